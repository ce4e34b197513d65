"""clamp, clamp_min and clamp_max, with scalar or tensor bounds."""

import math

import torch

from ...elementwise.define import define_in
from ...elementwise.functions import function_in
from ...elementwise.ops import differentiable_op
from ...runtime.arguments import FLOATS, INTEGERS, common_dtype, dtype_of
from ...runtime.autograd import needs_graph
from ...runtime.destinations import invoke
from ...runtime.private import in_transform
from ...runtime.public import public
from . import mask
from .bounds import kernel_bounds, scalar_bounds
from .conventions import IGNORES_LONE_NAN, SHARES_TIES

Bound = torch.Tensor | float | None

_REAL = FLOATS | INTEGERS
_min, _max, _both = (
    define_in(
        __package__, name, inputs=n, scalars={"shares_ties": 0}, piecewise_linear=True, dtypes=_REAL
    )
    for name, n in [("clamp_min_tensor", 2), ("clamp_max_tensor", 2), ("clamp_tensor", 3)]
)
# A float bound changes an integer tensor's dtype, which is more than `define` knows about.
_scalar = differentiable_op(
    function_in(__package__, "clamp_scalar", scalars=4, prepare=kernel_bounds),
    function_in(__package__, "clamp_scalar_backward", scalars=4, prepare=kernel_bounds),
    "clamp_scalar",
)


def _clamp(
    input: torch.Tensor, low: Bound, high: Bound, inplace: bool, out: torch.Tensor | None = None
) -> torch.Tensor:
    dtype = dtype_of("clamp", input, _REAL)
    if low is None and high is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    if all(bound is None or isinstance(bound, torch.Tensor) for bound in (low, high)):
        if low is None or high is None:
            op, bound = (_max, high) if low is None else (_min, low)
            return op(input, bound, int(SHARES_TIES), inplace=inplace, out=out)
        if common_dtype("clamp", input, low, high) == torch.bool:
            raise NotImplementedError('"clamp" with two bounds is not implemented for bool')
        return _both(input, low, high, int(SHARES_TIES), inplace=inplace, out=out)

    dtype, scalars = scalar_bounds(input, low, high)
    if out is not None and dtype_of("clamp", out) != dtype:
        raise RuntimeError(f"clamp: Found dtype {out.dtype} for out but expected {dtype}")
    if needs_graph([input]) and not in_transform():
        order = mask.dense_order(input)
        if order is not None:
            return invoke(
                mask.clamp_mask, input, *scalars, order, inplace=inplace, out=out, saves_input=False
            )
    return invoke(_scalar, input, *scalars, dtype, inplace=inplace, out=out)


def _lone_nan(low: Bound, high: Bound) -> tuple[Bound, Bound]:
    lone = high if low is None else low if high is None else None
    if IGNORES_LONE_NAN and isinstance(lone, float) and math.isnan(lone):
        return (None, math.inf) if low is None else (-math.inf, None)
    return low, high


@public
def clamp(
    input: torch.Tensor, min: Bound = None, max: Bound = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Limit `input` to [min, max]. The bounds are both numbers, or both tensors that broadcast.

    Crossed bounds give `max`, and NaN stays NaN. The gradient on a bound follows PyTorch's.
    """
    return _clamp(input, *_lone_nan(min, max), False, out)


@public
def clamp_min(input: torch.Tensor, min: Bound, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Limit `input` from below."""
    return _clamp(input, min, None, False, out)


@public
def clamp_max(input: torch.Tensor, max: Bound, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Limit `input` from above."""
    return _clamp(input, None, max, False, out)


@public
def clamp_(input: torch.Tensor, min: Bound = None, max: Bound = None) -> torch.Tensor:
    """`clamp` in place."""
    return _clamp(input, *_lone_nan(min, max), True)


@public
def clamp_min_(input: torch.Tensor, min: Bound) -> torch.Tensor:
    """`clamp_min` in place."""
    return _clamp(input, min, None, True)


@public
def clamp_max_(input: torch.Tensor, max: Bound) -> torch.Tensor:
    """`clamp_max` in place."""
    return _clamp(input, None, max, True)
