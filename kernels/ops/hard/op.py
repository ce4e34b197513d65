"""hardsigmoid and hardswish."""

import torch

from ...elementwise.define import define_in
from ...runtime.public import public


def hardswish_slope(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x <= -3, 0, torch.where(x < 3, (x + 1.5) / 3, 1))


_hardsigmoid = define_in(__package__, "hardsigmoid", piecewise_linear=True)
_hardswish = define_in(__package__, "hardswish", derivative=hardswish_slope)


@public
def hardsigmoid(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return the ramp from 0 at -3 to 1 at 3. The gradient at both knees is 0."""
    return _hardsigmoid(input, inplace=inplace)


@public
def hardswish(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return `input * hardsigmoid(input)`. The gradient is 0 at -3 and 1 at 3."""
    return _hardswish(input, inplace=inplace)
