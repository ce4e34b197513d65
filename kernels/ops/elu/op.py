"""elu, celu and selu: one kernel with three sets of constants."""

import torch

from ...elementwise.define import define_in
from ...runtime.arguments import FLOATS, dtype_of, number, rounded, symbolic, widened
from ...runtime.public import public

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def slope(x: torch.Tensor, positive: float, negative: float, rate: float) -> torch.Tensor:
    # The inner `where` keeps an overflow in the unused branch out of the next derivative.
    return torch.where(x <= 0, rate * negative * (rate * torch.where(x < 0, x, 0)).exp(), positive)


def slope_from_result(
    y: torch.Tensor, positive: float, negative: float, rate: float
) -> torch.Tensor:
    return torch.where(y <= 0, rate * (torch.where(y < 0, y, 0) + negative), positive)


_SCALARS = {"scale": 1.0, "alpha": 1.0, "rate": 1.0}
_from_input = define_in(__package__, "elu", scalars=_SCALARS, derivative=slope)
_from_result = define_in(
    __package__,
    "elu",
    "elu_from_result",
    scalars=_SCALARS,
    derivative=slope_from_result,
    saves="output",
    backward="elu_backward_from_result",
)


def _elu(
    x: torch.Tensor, positive: float, negative: float, rate: float, inplace: bool
) -> torch.Tensor:
    wide = widened(dtype_of("elu", x, FLOATS))
    negative, rate = rounded("elu", "alpha", negative, wide), rounded("elu", "1/alpha", rate, wide)
    # The result tells which branch was taken only while it keeps the input's sign.
    op = _from_result if inplace and not symbolic(negative) and negative >= 0 else _from_input
    return op(x, positive, negative, rate, inplace=inplace)


@public
def elu(input: torch.Tensor, alpha: float = 1.0, inplace: bool = False) -> torch.Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _elu(input, 1.0, number("elu", "alpha", alpha), 1.0, inplace)


@public
def celu(input: torch.Tensor, alpha: float = 1.0, inplace: bool = False) -> torch.Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    alpha = number("celu", "alpha", alpha)
    if not symbolic(alpha) and alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return _elu(input, 1.0, alpha, 1 / alpha, inplace)


@public
def selu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the scaled ELU that keeps a standard normal input at mean 0 and variance 1."""
    return _elu(input, SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1.0, inplace)
