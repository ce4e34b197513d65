"""hardshrink and softshrink."""

import torch

from ...elementwise.define import define_in
from ...runtime.arguments import FLOATS, dtype_of, number, rounded
from ...runtime.public import public

_hardshrink, _softshrink = (
    define_in(
        __package__, name, scalars={"lambd": 0.5}, backward="shrink_backward", piecewise_linear=True
    )
    for name in ("hardshrink", "softshrink")
)


@public
def hardshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """Return 0 within `lambd` of zero, and `input` elsewhere. `lambd` is rounded to its dtype."""
    dtype = dtype_of("hardshrink", input, FLOATS)
    return _hardshrink(input, rounded("hardshrink", "lambd", lambd, dtype))


@public
def softshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """Move `input` towards 0 by `lambd`, stopping at 0. `lambd` is rounded to its dtype."""
    dtype = dtype_of("softshrink", input, FLOATS)
    largest = torch.finfo(dtype).max
    if not 0 <= number("softshrink", "lambd", lambd) <= largest:
        raise RuntimeError(
            f"softshrink: lambda must be in range [0, {largest:g}] for input dtype {dtype}, "
            f"but found {lambd}"
        )
    return _softshrink(input, rounded("softshrink", "lambd", lambd, dtype))
