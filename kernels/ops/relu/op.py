"""relu and leaky_relu."""

import torch

from ...backends.plans import INTEGERS, widened
from ...runtime.arguments import FLOATS, dtype_of, rounded
from ...runtime.public import public
from ...runtime.sources import Sources

define = Sources(__package__).define

_NUMBERS = FLOATS | INTEGERS - {torch.bool}
_SLOPE = {"negative_slope": 0.01}
_relu = define("relu", piecewise_linear=True, saves="output", dtypes=_NUMBERS)
_leaky_relu = define("leaky_relu", scalars=_SLOPE, piecewise_linear=True)
_leaky_from_result = define("leaky_relu", scalars=_SLOPE, piecewise_linear=True, saves="output")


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
    if inplace and slope >= 0:
        return _leaky_from_result(input, slope, inplace=True)
    return _leaky_relu(input, slope, inplace=inplace)
