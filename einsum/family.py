from pullback.extend import Family

family = Family("einsum")
