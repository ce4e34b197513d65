"""gelu, silu and swiglu."""

import math

import torch

from ...elementwise.define import define_in
from ...runtime.public import public


def gelu_slope(x: torch.Tensor) -> torch.Tensor:
    return (-x / math.sqrt(2)).erfc() / 2 + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)


def gelu_tanh_slope(x: torch.Tensor) -> torch.Tensor:
    x, scale = x.clamp(-100, 100), math.sqrt(8 / math.pi)
    u = scale * (x + 0.044715 * x**3)
    return u.sigmoid() * (1 + x * (-u).sigmoid() * scale * (1 + 3 * 0.044715 * x**2))


def silu_slope(x: torch.Tensor) -> torch.Tensor:
    x = x.clamp(-1000, 1000)  # Flat out there, where inf * 0 would make the next derivative NaN.
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def swiglu_slopes(gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return silu_slope(gate) * up, gate * gate.clamp(-1000, 1000).sigmoid()


_GELUS = {
    "none": define_in(__package__, "gelu", derivative=gelu_slope),
    "tanh": define_in(__package__, "gelu_tanh", derivative=gelu_tanh_slope),
}
_silu = define_in(__package__, "silu", derivative=silu_slope)
_swiglu = define_in(__package__, "swiglu", inputs=2, derivative=swiglu_slopes)


@public
def gelu(input: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    """Return `input` times the normal distribution function of it, or that function's tanh form."""
    if approximate not in _GELUS:
        error = RuntimeError if isinstance(approximate, str) else TypeError
        raise error(f"approximate argument must be either none or tanh, not {approximate!r}")
    return _GELUS[approximate](input)


@public
def silu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """Return `input * sigmoid(input)`."""
    return _silu(input, inplace=inplace)


@public
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Return `silu(gate) * up` from one kernel, saving only the two inputs for backward."""
    return _swiglu(gate, up)
