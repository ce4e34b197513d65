"""glu. The halves are views, so nothing is split off or joined in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...elementwise import launches
from ...elementwise.functions import function_in
from ...runtime.arguments import FLOATS, dtype_of, from_the_end
from ...runtime.op import op
from ...runtime.public import public
from ...runtime.saved import Saved
from ...runtime.sharding import broadcasting
from ...runtime.strides import dense_strides, empty_result, stride_order

_FORWARD, _BACKWARD = function_in(__package__, "glu"), function_in(__package__, "glu_backward")


def halves(tensor: Tensor, dim: int) -> Sequence[Tensor]:
    return tensor.tensor_split(2, dim)


@op(batched=["input"])
def glu_forward(input: Tensor, dim: int) -> Tensor:
    shape = list(input.shape)
    shape[dim] //= 2
    if input.is_contiguous():
        return input.new_empty(shape)
    return input.new_empty_strided(
        shape, dense_strides(shape, stride_order(shape, [input.stride()]))
    )


glu_forward.definition.sharding = lambda input, dim: broadcasting([input], whole=[dim])


@launches.on_each_backend(glu_forward, _FORWARD)
def launch_forward(backend: str, out: Tensor, input: Tensor, dim: int) -> None:
    launches.apply(backend, _FORWARD, halves(input, dim), [out], (), input.dtype)


@glu_forward.backward
def _(saved: Saved, grad: Tensor) -> Tensor:
    return glu_backward(grad, saved.input, saved.dim)


@op(batched=["grad", "input"])
def glu_backward(grad: Tensor, input: Tensor, dim: int) -> Tensor:
    """The input's gradient is one tensor, whose halves are the two outputs of one launch."""
    return empty_result(input.shape, [input], input.dtype)


@launches.on_each_backend(glu_backward, _BACKWARD)
def launch_backward(backend: str, out: Tensor, grad: Tensor, input: Tensor, dim: int) -> None:
    inputs = (grad, *halves(input, dim))
    launches.apply(backend, _BACKWARD, inputs, halves(out, dim), (), input.dtype)


@glu_backward.formula
def _(grad: Tensor, input: Tensor, dim: int) -> Tensor:
    a, b = halves(input, dim)
    gate = b.sigmoid()
    return torch.cat([grad * gate, grad * a * gate * (-b).sigmoid()], dim)


@public
def glu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Split `input` along `dim` into halves a and b, and return `a * sigmoid(b)`."""
    dtype_of("glu", input, FLOATS)
    if input.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    dim = from_the_end("glu", dim, input.dim())
    if input.shape[dim] % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim + input.dim()} is size "
            f"{input.shape[dim]}"
        )
    return glu_forward(input, dim)
