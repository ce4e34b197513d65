"""relu and leaky_relu."""

import torch

from ...elementwise.define import define_in
from ...runtime.arguments import FLOATS, INTEGERS, dtype_of, rounded, symbolic, widened
from ...runtime.public import public

_NUMBERS = FLOATS | INTEGERS - {torch.bool}
_SLOPE = {"negative_slope": 0.01}
_relu = define_in(__package__, "relu", piecewise_linear=True, saves="output", dtypes=_NUMBERS)
_leaky_relu = define_in(__package__, "leaky_relu", scalars=_SLOPE, piecewise_linear=True)
_leaky_from_result = define_in(
    __package__,
    "leaky_relu",
    "leaky_relu_from_result",
    scalars=_SLOPE,
    piecewise_linear=True,
    saves="output",
)


@public
def relu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return max(input, 0). NaN stays NaN, and the gradient at 0 is 0."""
    return _relu(input, inplace=inplace)


@public
def leaky_relu(
    input: torch.Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> torch.Tensor:
    """Return `input` where it is positive, and `input * negative_slope` elsewhere."""
    wide = widened(dtype_of("leaky_relu", input, FLOATS))
    slope = rounded("leaky_relu", "negative_slope", negative_slope, wide)
    # In place, the result stands in for the input, unless a negative slope has flipped its sign.
    if inplace and not symbolic(slope) and slope >= 0:
        return _leaky_from_result(input, slope, inplace=True)
    return _leaky_relu(input, slope, inplace=inplace)
