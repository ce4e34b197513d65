"""sgn, for real and complex tensors."""

import torch
from torch import Tensor

from ...elementwise.functions import function_in
from ...elementwise.launches import DTYPES
from ...elementwise.ops import differentiable_op, forward_op
from ...runtime.arguments import dtype_of
from ...runtime.destinations import invoke
from ...runtime.public import public
from ...runtime.saved import Saved

_real = forward_op(function_in(__package__, "sgn_real"), "sgn_real", inputs=1)
_real.save(lambda *args: {})
_real.definition.jvp = lambda saved, tangent: torch.zeros_like(tangent)


@_real.backward
def _(saved: Saved, grad: Tensor) -> Tensor:
    """A step has slope 0, so its gradient is one zero seen through strides of 0."""
    return grad.new_zeros(()).expand(grad.shape)


def complex_gradient(grad: Tensor, z: Tensor) -> list[Tensor]:
    away = torch.where(z == 0, 1, z)
    unit = away / away.abs()
    return [torch.where(z == 0, 0, 1j * unit * (unit.conj() * grad).imag / away.abs())]


# The Jacobian is a symmetric 2 x 2 matrix, so the backward kernel serves forward mode as well.
_complex = differentiable_op(
    function_in(__package__, "sgn_complex"),
    function_in(__package__, "sgn_complex_backward"),
    "sgn_complex",
    formula=complex_gradient,
)


def _sgn(input: Tensor, inplace: bool, out: Tensor | None) -> Tensor:
    dtype = dtype_of("sgn", input, DTYPES)
    if out is not None and dtype_of("sgn", out) != dtype:
        raise RuntimeError(f"sgn: Found dtype {out.dtype} for out but expected {dtype}")
    op = _complex if dtype.is_complex else _real
    return invoke(op, input, dtype, inplace=inplace, out=out, saves_input=dtype.is_complex)


@public
def sgn(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return `input / abs(input)`, and 0 at 0. A real NaN gives 0, as in PyTorch."""
    return _sgn(input, False, out)


@public
def sgn_(input: torch.Tensor) -> torch.Tensor:
    """`sgn` in place."""
    return _sgn(input, True, None)
