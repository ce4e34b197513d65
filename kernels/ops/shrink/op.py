"""hardshrink and softshrink."""

import torch

from ...elementwise.define import define_in
from ...runtime.arguments import FLOATS, dtype_of, number, rounded, symbolic
from ...runtime.public import public

_hardshrink, _softshrink = (
    define_in(
        __package__, name, scalars={"lambd": 0.5}, backward="shrink_backward",
        piecewise_linear=True, prepare=prepare,
    )
    for name, prepare in [
        ("hardshrink", lambda _, dtype, lambd: [rounded("hardshrink", "lambd", lambd, dtype)]),
        ("softshrink", lambda _, dtype, lambd: [_soft_threshold(lambd, dtype)]),
    ]
)  # fmt: skip


def _soft_threshold(lambd: float, dtype: torch.dtype) -> float:
    lambd, largest = number("softshrink", "lambd", lambd), torch.finfo(dtype).max
    if not symbolic(lambd) and not 0 <= lambd <= largest:
        raise RuntimeError(
            f"softshrink: lambda must be in range [0, {largest:g}] for input dtype {dtype}, "
            f"but found {lambd}"
        )
    return rounded("softshrink", "lambd", lambd, dtype)


@public
def hardshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """Return 0 within `lambd` of zero, and `input` elsewhere. `lambd` is rounded to its dtype."""
    dtype = dtype_of("hardshrink", input, FLOATS)
    return _hardshrink(input, rounded("hardshrink", "lambd", lambd, dtype))


@public
def softshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """Move `input` towards 0 by `lambd`, stopping at 0. `lambd` is rounded to its dtype."""
    return _softshrink(input, _soft_threshold(lambd, dtype_of("softshrink", input, FLOATS)))
