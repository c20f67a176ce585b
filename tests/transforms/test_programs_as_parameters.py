"""What `pullback.extend` offers to an op that holds a program."""

import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import extend
from pullback.testing import assert_close

X, W = np.array([0.3 + 1j, -0.8]), np.array([[1.0, 2j], [3.0, 4.0]])


def test_staging_gives_the_closure_as_inputs():
    def loss(w):
        program, captured = extend.stage_function(lambda x: [w * x], [extend.Spec((), pb.float64)])
        assert len(captured) == 1 and len(program.inputs) == 2
        return program.evaluate(*captured, pb.asarray(3.0))[0]

    assert pb.grad(loss)(2.0) == 3


def test_the_transforms_of_a_program_match_those_of_its_function():
    def f(w, x):
        return [pb.sin(w) @ x, pb.sum(w)]

    w, x = pb.asarray(W), pb.asarray(X)
    program, _ = extend.stage_function(f, [w.spec, x.spec])
    pushed, live = extend.jvp_program(program, (False, True))
    assert live == (True, False)
    assert_close(pushed.evaluate(w, x, 2 * x), [*f(w, x), f(w, 2 * x)[0]])
    expected = pb.vjp(f, w, x)[1]([x, x[0]])
    assert_close(extend.vjp_program(program, (True, True)).evaluate(w, x, x, x[0]), list(expected))
    assert_close(extend.transpose_program(program, (False, True)).evaluate(w, x, x[0]), [expected[1]])
    with pytest.raises(pb.MissingRuleError, match="sin"):
        extend.transpose_program(program, (True, False))
    mapped, has = extend.batch_program(program, (False, True), 2)
    assert has == (True, False)
    assert_close(mapped.evaluate(w, w), [w @ pb.sin(w).T, pb.sum(w)])


def test_an_op_says_what_it_holds():
    def f(x):
        x = pb.fori_loop(0, 7, lambda _, x: pb.cond(x > 0, pb.sin, pb.cos, x), x)
        return pb.while_loop(lambda x: x < 1, pb.exp, x)

    found = [
        (op.name, len(op.programs(params)), op.runs(params))
        for op, _, _, params in pb.make_program(f, np.float64(1)).equations
        if isinstance(op, extend.HigherOrderPrimitive)
    ]
    assert found == [("scan", 1, 7), ("while_loop", 2, None)]


def test_a_program_pickles():
    def f(x):
        return [pb.fori_loop(0, 2, lambda i, x: (x * np.arange(2.0) + 1).astype(pb.float32), x)]

    x = pb.ones(2, pb.float32)
    program, captured = extend.stage_function(f, [x.spec])
    loaded = pickle.loads(pickle.dumps(program))
    assert loaded == program
    assert_close(loaded.evaluate(*captured, x), f(x))


def test_a_pickled_program_can_be_prepared():
    weights = pb.asarray([2.0, 3.0])
    program = pb.make_program(lambda p: {"y": p["x"] * weights + np.arange(2.0), "n": 1}, {"x": pb.ones(2)})
    result = pb.prepare(pickle.loads(pickle.dumps(program))).run({"x": pb.asarray([1.0, 2.0])})
    assert result["y"].tolist() == [2, 7] and result["n"] == 1


def test_merge_undoes_partition():
    mask = (True, False, True)
    marked, rest = extend.partition("abc", mask)
    assert (marked, rest) == (["a", "c"], ["b"])
    assert extend.merge(marked, mask, rest) == list("abc") and extend.merge(marked, mask) == ["a", None, "c"]
