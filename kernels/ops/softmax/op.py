"""softmax and log_softmax: their checks and derivatives."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, from_the_end, unsupported
from ...runtime.op import op
from ...runtime.public import public
from ...runtime.saved import Saved
from ...runtime.sharding import broadcasting
from ...runtime.strides import empty_contiguous
from ..copy.op import convert
from . import launches


@op(batched=["x"])
def softmax_forward(x: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    """`dim` counts from the end, so that it stays right under vmap."""
    return empty_contiguous(x, dtype)


softmax_forward.triton(launches.triton_forward)
softmax_forward.metal(launches.metal_forward)
softmax_forward.definition.replayable = True
softmax_forward.definition.sharding = lambda x, dim, *_: broadcasting([x], whole=[dim])


@softmax_forward.save
def _(y: Tensor, *args: Any) -> dict[str, Tensor]:
    return {"y": y}  # Backward needs only the result, so the input can be freed.


@softmax_forward.backward
def _(saved: Saved, dy: Tensor) -> Tensor:
    return softmax_backward(saved.y, dy, saved.dim, saved.log, saved.needs_grad["x"])


@op(batched=["y", "dy"])
def softmax_backward(y: Tensor, dy: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    return empty_contiguous(y, dtype)


softmax_backward.triton(launches.triton_backward)
softmax_backward.metal(launches.metal_backward)
softmax_backward.definition.replayable = True


@softmax_backward.formula
def _(y: Tensor, dy: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Tensor:
    if log:
        return dy - y.exp() * dy.sum(dim, keepdim=True)
    return y * (dy - (dy * y).sum(dim, keepdim=True))


def _normalise(
    name: str, input: Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None, log: bool
) -> Tensor:
    if (given := dtype_of(name, input)).is_complex:
        raise unsupported(name, given, FLOATS)
    if dtype is None:
        dtype = torch.float32 if autocasts_to_float32(f"{name}.int", input) else given
    if dtype not in FLOATS:
        raise unsupported(name, dtype, FLOATS)
    if dim is None:
        message = f"Implicit dimension choice for {name} has been deprecated: pass dim"
        warnings.warn(message, stacklevel=stacklevel + 1)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    dim = from_the_end(name, dim, input.dim())
    # The kernels widen as they load. A conversion that rounds has to be made beforehand.
    if given != dtype and (given not in FLOATS or given.itemsize >= dtype.itemsize):
        input = convert(input, dtype)
    if input.dim() == 0:
        return softmax_forward(input[None], dim, log, dtype)[0]
    return softmax_forward(input, dim, log, dtype)


@public
def softmax(
    input: torch.Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return exp(input), scaled to sum to 1 along `dim`. `dtype` converts the input first.

    An entry of -inf gets probability 0. A row of nothing else is NaN, as in PyTorch.
    """
    return _normalise("softmax", input, dim, _stacklevel, dtype, log=False)


@public
def log_softmax(
    input: torch.Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return the logarithm of `softmax`, which stays finite where the probability underflows."""
    return _normalise("log_softmax", input, dim, _stacklevel, dtype, log=True)
