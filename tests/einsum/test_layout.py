import math

import numpy as np
import pytest

import pullback as pb
from pullback.compiler import layout
from pullback.compiler.simplify import simplify
from pullback.cpu.target import TARGET
from pullback.extend import Spec
from pullback.gpu.target import TARGET as CUDA
from pullback.ops.gemm import gemm_labels
from pullback.testing import assert_close, normal


def arranged(f, *specs, target=TARGET):
    return layout.choose_layouts(simplify(pb.make_program(f, *specs), target.kind), target)


def copied(program):
    """The elements that its contractions permute if each is a GEMM."""
    total = 0
    for op, inputs, outputs, params in program.equations:
        if op.name == "contract":
            specs, labels = [atom.spec for atom in (*inputs, *outputs)], params["labels"]
            sizes = {k: n for term, spec in zip(labels, specs) for k, n in zip(term, spec.shape)}
            total += sum(x.size for x, a, b in zip(specs, labels, gemm_labels(labels, sizes)) if a != b)
    return total


def test_transposes_and_conjugates_fold_into_the_contraction():
    x = Spec((3, 3), "complex128")
    (equation,) = arranged(lambda a, b: (a.mH @ b.conj()).T, x, x).equations
    assert equation.params["conj"] == (True, True)
    rng = np.random.default_rng(0)
    a, b = (normal(3, 3)(rng, x.dtype) for _ in range(2))
    assert_close(pb.jit(lambda a, b: (a.mH @ b.conj()).T)(a, b), (a.conj().T @ b.conj()).T)


def test_a_contraction_with_two_uses_is_not_repeated():
    x = Spec((3, 3), "float64")
    program = arranged(lambda a, b: ((a @ b).T, a @ b), x, x)
    assert [equation.op.name for equation in program.equations] == ["contract", "transpose"]


def test_permutations_vanish_forward_and_backward():
    def loss(a, b, c):
        ab = pb.tanh(pb.einsum("ijk,klm->mjli", a, b))
        return pb.sum(pb.einsum("mjli,lmn->jni", ab, c) ** 2)

    f, specs = pb.value_and_grad(loss, (0, 1, 2)), [Spec((30, 30, 30), "float64")] * 3
    assert copied(simplify(pb.make_program(f, *specs))) >= 3 * 30**4
    assert copied(arranged(f, *specs)) == 0


def test_a_huge_value_between_two_groupings_is_looped_over_and_not_permuted():
    def f(corner, edge, site):
        half = pb.einsum("lcui,cej->luiej", corner, edge)
        return pb.sum(pb.einsum("luiej,stuler->stirj", half, site) ** 2)

    shapes = (36, 128, 36, 128), (128, 36, 128), (2, 2, 36, 36, 36, 36)
    given, huge = (pb.grad(f, (0, 1, 2)), *(Spec(shape, "float64") for shape in shapes)), 36**3 * 128**2
    assert copied(arranged(*given, target=CUDA)) < huge / 10
    assert copied(arranged(*given, target=CUDA._replace(min_looped_product=math.inf))) >= huge


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_keep_their_values(seed, device, monkeypatch):
    monkeypatch.setattr(layout, "_SMALL", 0)
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 7)
    terms = [rng.permutation(7)[:4].tolist() for _ in range(5)]
    arrays = [rng.standard_normal(sizes[term]) / math.sqrt(sizes[term].prod()) for term in terms]
    kept = [rng.permutation(sorted({*a, *b}))[:4].tolist() for a, b in [terms[:2]]]
    for term in terms[2:]:
        kept.append(rng.permutation(sorted({*kept[-1], *term}))[:4].tolist())

    def loss(x, *others):
        seen = []
        for other, term, before, after in zip(others, terms[1:], [terms[0], *kept], kept):
            x = pb.einsum(x, before, other, term, after)
            x = x * x + 2 * x
            seen.append(x)
        return pb.sum(x) + pb.sum(seen[seed % 4][0]), seen[seed % 3]

    f, tensors = pb.value_and_grad(loss, tuple(range(5)), has_aux=True), [pb.asarray(a) for a in arrays]
    assert_close(pb.jit(f)(*tensors), f(*tensors))
