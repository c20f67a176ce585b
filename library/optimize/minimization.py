"""SciPy's minimizers for pytrees of real and complex tensors, on any device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback import Tensor, tree
from pullback.extend import Progress, following, is_eager, is_inexact, ravel_real

Vector = NDArray[np.float64]

_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_WITH_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_WITH_HESSIAN = ("dogleg", "trust-exact")
_NO_DERIVATIVE = (
    "minimize has no derivative in what fun is given or closes over, so that is dropped; for one, use "
    "optimize.root of the gradient, or else pass those values through stop_gradient"
)


def _to_host(x: Tensor) -> Vector:
    return np.array(x.detach().to_device("cpu"), np.float64)


class _Point(NamedTuple):
    x: Vector
    value: float
    gradient: Vector | None
    aux: Any

    def is_finite(self) -> bool:
        return math.isfinite(self.value) and (self.gradient is None or bool(np.isfinite(self.gradient).all()))

    def uphill(self, x: Vector) -> _Point:
        """What stands in for a failure at `x`: a parabola from here, lowest a quarter of the way there."""
        if self.gradient is None:
            return _Point(x, math.inf, None, None)
        step = x - self.x
        rise = max(abs(float(self.gradient @ step)), 4 * math.ulp(self.value))
        return _Point(x, self.value + rise, self.gradient + 4 * rise * step / (step @ step or 1), None)


class _Trials:
    """Evaluates trial points, remembers the best, and turns a failure into a reason to step back."""

    def __init__(self, evaluate: Callable[[Vector, Any], _Point], state: Any) -> None:
        self.evaluate, self.state = evaluate, state
        self.best: _Point | None = None
        self.failures = self.count = 0

    def __call__(self, x: Vector) -> Any:
        self.count += 1
        try:
            point = self.evaluate(x.copy(), self.state)
        except np.linalg.LinAlgError:
            if self.best is None:
                raise
            point = _Point(x, math.nan, None, None)
        if not point.is_finite():
            self.failures += 1
            point = self.best.uphill(x) if self.best else point
        elif self.best is None or point.value <= self.best.value:
            self.best, self.state = point, None if self.state is None else point.aux
        return point.value if point.gradient is None else (point.value, point.gradient.copy())


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = "L-BFGS-B",
    *,
    jit: bool = False,
    progress: bool = False,
    callback: Callable[[Any], object] | None = None,
    has_aux: bool = False,
    state: Any = None,
    **settings: Any,
) -> Any:
    """Minimize the real scalar `fun(x, *args)` over the pytree `x`, starting from `x0`.

    Methods get the gradients, Hessian-vector products or Hessians that they use; `jit` compiles these.
    `callback(x)` runs after each iteration. `settings` (`tol`, `options`, `bounds`, ...) go to
    `scipy.optimize.minimize`, whose variables are the leaves in order, a complex one as its real parts
    and then its imaginary parts. In the result, `x` and `jac` are pytrees like `x0`.

    With `has_aux`, `fun` returns `(value, aux)`, and the result has the `aux` of its `x`. With a `state`,
    such as a solver's starting point, the call is `fun(x, state, *args)`, and its `aux` is the next state:
    each evaluation gets that of the lowest point so far.

    The search steps back from a trial point at which `fun` raises `LinAlgError` or `ConvergenceError`, or is
    not finite. The result counts these as `nfail`.
    """
    import scipy.optimize

    args = args if isinstance(args, tuple | list) else (args,)
    method = method or ("SLSQP" if settings.get("constraints") else "L-BFGS-B")
    with following(tree.leaves((x0, args, state))):
        x0 = pb.stop_gradient(tree.map(pb.asarray, x0))
    dtypes = [x.dtype for x in tree.leaves(x0)]
    if not dtypes or not all(map(is_inexact, dtypes)):
        given = ", ".join(map(str, dtypes)) or "no leaves"
        raise pb.DTypeError(f"minimize: x0 must hold floating or complex tensors; got {given}")
    vector, unpack = ravel_real(x0)
    name, has_aux = method.lower(), has_aux or state is not None

    def compiled(f: Callable[..., Any]) -> Callable[..., Any]:
        return pb.jit(f) if jit else f

    def objective(v: Tensor, carried: Any) -> Any:
        result = fun(unpack(v), *(() if carried is None else (carried,)), *args)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise pb.DTypeError("minimize: with has_aux or state, fun must return a pair (value, aux)")
        return (result[0], pb.stop_gradient(result[1])) if has_aux else (result, None)

    def upload(array: Vector) -> Tensor:
        return pb.asarray(array, vector.dtype, device=vector.device)

    @compiled
    def value_and_slope(v: Tensor, carried: Any) -> Any:
        if name in _WITHOUT_GRADIENT:
            return objective(v, carried), None
        return pb.value_and_grad(objective, has_aux=True)(v, carried)

    @compiled
    def curvature(v: Tensor, t: Tensor, carried: Any) -> Any:
        return pb.jvp(pb.grad(lambda v: objective(v, carried)[0]), (v,), (t,))[1]

    def evaluate(v: Vector, carried: Any) -> _Point:
        (value, aux), slope = value_and_slope(upload(v), carried)
        if not (trials.best or is_eager([value])):
            warnings.warn(_NO_DERIVATIVE, RuntimeWarning, stacklevel=2)
        return _Point(v, _to_host(value).item(), None if slope is None else _to_host(slope), aux)

    def product(v: Vector, t: Vector) -> Vector:
        try:
            return _to_host(curvature(upload(v), upload(t), trials.state))
        except np.linalg.LinAlgError:
            if trials.best is None or np.array_equal(v, trials.best.x):
                raise
            return t  # some methods ask for it at a trial point that they will then reject

    trials = _Trials(evaluate, state)
    if name not in _WITHOUT_GRADIENT:
        settings["jac"] = True
    if name in _WITH_PRODUCTS:
        settings["hessp"] = product
    elif name in _WITH_HESSIAN:
        settings["hess"] = lambda v: np.array([product(v, t) for t in np.eye(len(v))])

    failures = {0: 0}  # at the end of each iteration, by its count of trials: SLSQP may end with an idle one
    with Progress("minimize", (settings.get("options") or {}).get("maxiter"), progress) as bar:

        def after_iteration(v: Vector, *_: object) -> None:
            failures[trials.count] = trials.failures
            bar.advance(f"loss {trials.best.value if trials.best else math.nan:.8g}")
            if callback:
                callback(unpack(upload(v)))

        result = scipy.optimize.minimize(
            trials, _to_host(vector), method=method, callback=after_iteration, **settings
        )
    result.nfail = trials.failures
    earlier = [*failures.values()][-2:][0]  # before the last iteration
    if trials.failures > earlier and name not in _WITHOUT_GRADIENT:
        result.success, result.message = False, f"It stopped beside points where fun fails. {result.message}"
    if has_aux:
        known = trials.best if trials.best and np.array_equal(trials.best.x, result.x) else None
        result.aux = (known or evaluate(result.x, trials.state)).aux
    result.x = unpack(upload(result.x))
    if name not in _WITHOUT_GRADIENT:  # trust-constr keeps the constraints' Jacobians in `jac`
        result.jac = unpack(upload(result.get("grad", result.get("jac"))))
    return result
