// Spells a kernel's parameter types as integers in a mangled name, from which nvrtc.py reads them.
#pragma once

namespace pb_signature {

// NumPy's letter for the kind of a type; 'V' for anything that is not a number.
template <class T> constexpr char kind = 'V';
template <class T> constexpr char kind<pb::Complex<T>> = 'c';
#define PB_KIND(T, letter) template <> constexpr char kind<T> = letter;
#define PB_INTEGER(T) PB_KIND(signed T, 'i') PB_KIND(unsigned T, 'u')
PB_KIND(bool, 'b') PB_KIND(float, 'f') PB_KIND(double, 'f')
PB_INTEGER(char) PB_INTEGER(short) PB_INTEGER(int) PB_INTEGER(long) PB_INTEGER(long long)

template <class T> constexpr int size = sizeof(T);
template <> constexpr int size<void> = 0;

// Access is 0 by value, 1 through a pointer to const, 2 through any other pointer.
template <class T, int Access> constexpr int describe = size<T> << 10 | kind<T> << 2 | Access;
template <class T> constexpr int code = describe<T, 0>;
template <class T> constexpr int code<const T*> = describe<T, 1>;
template <class T> constexpr int code<T*> = describe<T, 2>;

template <int... Codes> struct List {};
template <class... Parameters> List<code<Parameters>...> of(void (*)(Parameters...));
template <class T> __device__ char probe;

}  // namespace pb_signature
