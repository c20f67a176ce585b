import numpy as np
import pytest


@pytest.fixture(params=["real", "complex"])
def draw(request):
    """`draw(*shape)` gives normal samples, and `draw.isometry(m, n)` orthonormal columns."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        x = rng.standard_normal(shape)
        return x + 1j * rng.standard_normal(shape) if request.param == "complex" else x

    normal.isometry = lambda m, n: np.linalg.qr(normal(m, n))[0]
    return normal
