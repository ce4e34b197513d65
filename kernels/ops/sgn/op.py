"""sgn, for real and complex tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from ...backends.plans import Scalars, Tensors
from ...runtime.arguments import dtype_of
from ...runtime.calls import invoke
from ...runtime.elementwise import Backward, Broadcasting, Elementwise
from ...runtime.op import Options, Saved
from ...runtime.public import public
from ...runtime.sources import Sources

_sources = Sources(__package__)


class RealSign(Broadcasting):
    """A step has slope 0, so its gradient is one zero seen through strides of 0."""

    keeps_input = False

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        return [grads[0].new_zeros(()).expand(grads[0].shape)]

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        return [torch.zeros_like(tangents[0])]


class ComplexSignBackward(Backward):
    """The Jacobian is a symmetric 2 x 2 matrix, so this kernel serves forward mode as well."""

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        grad, z = tensors
        away = torch.where(z == 0, 1, z)
        unit = away / away.abs()
        return [torch.where(z == 0, 0, 1j * unit * (unit.conj() * grad).imag / away.abs())]


_REAL = RealSign("sgn_real", _sources.function("sgn_real"), 1, 1)
_COMPLEX = Elementwise(
    _sources.function("sgn_complex"),
    ComplexSignBackward("sgn_complex_backward", _sources.function("sgn_complex_backward"), 1, None),
)


def _sgn(input: torch.Tensor, inplace: bool, out: torch.Tensor | None) -> torch.Tensor:
    dtype = dtype_of("sgn", input)
    if out is not None and dtype_of("sgn", out) != dtype:
        raise RuntimeError(f"sgn: Found dtype {out.dtype} for out but expected {dtype}")
    return invoke(_COMPLEX if dtype.is_complex else _REAL, (input,), (), (dtype,), inplace, out)


@public
def sgn(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return `input / abs(input)`, and 0 at 0. A real NaN gives 0, as in PyTorch."""
    return _sgn(input, False, out)


@public
def sgn_(input: torch.Tensor) -> torch.Tensor:
    """`sgn` in place."""
    return _sgn(input, True, None)
