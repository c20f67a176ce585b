"""Seeded random programs over lists of blocks, written once for NumPy and for pullback."""

import itertools
import math

import numpy as np


def random_blocks(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    parts = [rng.standard_normal((2, *shape)) for shape in shapes]
    return [(x[0] + 1j * x[1] if np.dtype(dtype).kind == "c" else x[0]).astype(dtype) for x in parts]


def _factors(size, rng):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return (*shape, size)


def moved(xp, x, rng):
    """A few views of a block."""
    for _ in range(rng.integers(4)):
        axis, choice = int(rng.integers(x.ndim)), rng.integers(7)
        if choice == 0:
            x = x.reshape(_factors(x.size, rng))
        elif choice <= 2:
            x = x.transpose(rng.permutation(x.ndim).tolist())
        elif choice == 3:
            part = slice(int(rng.integers(x.shape[axis])), None, int(rng.choice([1, 1, 2, -1])))
            x = x[(slice(None),) * axis + (part,)]
        elif choice == 4:
            x = xp.broadcast_to(x, (2, *x.shape))
        else:
            x = -x if choice == 5 else x.conj()
    return x


def joined(xp, blocks, rng):
    """Views of the blocks, as one tensor. Zeros fill in."""
    if len(blocks) > 3:
        cut = int(rng.integers(1, len(blocks)))
        blocks = [joined(xp, blocks[:cut], rng), joined(xp, blocks[cut:], rng)]
    parts = [moved(xp, x, rng) for x in blocks]
    width = _factors(math.gcd(*(x.size for x in parts)), rng)[0]
    parts = [x.reshape(width, -1) for x in parts]
    if rng.integers(4) == 0:
        parts.append(xp.zeros((width, 2), dtype=parts[0].dtype))
    return xp.concatenate(parts, axis=1) if rng.integers(2) else xp.concatenate([x.T for x in parts])


def moves(xp, blocks, seed):
    """Only data that moves: the blocks are joined, cut up and joined again."""
    rng = np.random.default_rng(seed)
    for _ in range(2):
        wholes = [joined(xp, [blocks[i] for i in rng.integers(len(blocks), size=6)], rng) for _ in range(5)]
        cuts = [np.unique([0, *rng.integers(len(x), size=3), len(x)]).tolist() for x in wholes]
        blocks = [x[a:b] for x, edges in zip(wholes, cuts) for a, b in itertools.pairwise(edges)]
    return wholes


def _stage(xp, name, x, rng):
    gram = lambda: x.conj().T @ x + xp.eye(x.shape[1], dtype=x.dtype)  # noqa: E731
    if name == "product":
        return x @ x.conj().T / x.shape[1]
    if name == "tensor":
        cube = xp.stack([x, -x[::-1]], axis=int(rng.integers(3)))
        return xp.einsum("abc,dbe->adce", cube, cube.conj()).reshape(len(cube) ** 2, -1)[:9, :7] / x.size
    if name == "solve":
        return xp.linalg.solve(gram(), x.T)
    if name == "cholesky":
        return xp.linalg.cholesky(gram())
    if name == "svd":
        return x * xp.linalg.svd(x, compute_uv=False)[0] / math.sqrt(x.size)
    if name == "eigh":
        return x * xp.log(xp.linalg.eigvalsh(gram()) + 1)
    if name == "qr":
        r = xp.linalg.qr(xp.concatenate([x, xp.eye(x.shape[1], dtype=x.dtype)]))[1]
        return r.conj().T @ r / len(x)
    return x / xp.sqrt(1 + xp.sum(abs(x) ** 2) / x.size)


STAGES = "product", "tensor", "solve", "cholesky", "svd", "eigh", "qr", "scale"


def mixed(xp, blocks, seed):
    """Stages of products and factorizations, which some blocks skip. Blocks meet between the stages."""
    rng = np.random.default_rng(seed)
    for name in rng.choice(STAGES, 3):
        blocks = [_stage(xp, name, x, rng) if rng.integers(8) else x for x in blocks]
        if rng.integers(2):
            total = sum(x[0, 0] for x in blocks) / len(blocks)
            blocks = [xp.concatenate([x, total * x[:1]]).T for x in blocks]
    return blocks
