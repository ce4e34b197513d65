"""copy_ and contiguous."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...elementwise import launches
from ...elementwise.functions import function_in
from ...elementwise.layout import Launch
from ...runtime.arguments import dtype_of
from ...runtime.destinations import invoke
from ...runtime.op import op
from ...runtime.private import in_transform
from ...runtime.public import public
from ...runtime.saved import Saved
from ...runtime.sharding import broadcasting
from ...runtime.strides import Tensors, broadcast_shape, dense_strides, empty_result, stride_order

_COPY = function_in(__package__, "copy")
_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}
_ORDERS = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}


def launch_copy(backend: str, destination: Tensor, source: Tensor) -> None:
    """Copy on one backend, with no checks."""
    launches.cached(_bind_copy, backend, (source, destination), ())


def _bind_copy(backend: str, tensors: Tensors) -> Launch:
    source, destination = tensors
    bits = _BITS.get(source.dtype)
    # With nothing to convert, move floats as integers: NaN payloads and subnormals then survive.
    if bits and source.dtype == destination.dtype and not (source.is_neg() or destination.is_neg()):
        tensors = [tensor.detach().view(bits) for tensor in tensors]
    return launches.bind_apply(backend, tensors, _COPY, 1, tensors[0].dtype)


@op
def convert(input: Tensor, dtype: torch.dtype, order: Sequence[int] | None = None) -> Tensor:
    """The input's values in another dtype, with its dimensions in `order`, fastest first."""
    launches.refuse_other_dtypes([input])
    strides = dense_strides(input.shape, order or stride_order(input.shape, [input.stride()]))
    return input.new_empty_strided(input.shape, strides, dtype=dtype)


@launches.on_each_backend(convert, _COPY)
def _(backend: str, out: Tensor, input: Tensor, *options: Any) -> None:
    launch_copy(backend, out, input)


def _convert_batch(size: int, has_batch: Any, input: Tensor, dtype: torch.dtype, order: Any) -> Any:
    return convert(input, dtype, order and [*[dim + 1 for dim in order], 0])


convert.save(lambda *args: {})
convert.backward(lambda saved, grad: _converted(grad, saved.needs_grad["input"]))
convert.definition.jvp = lambda saved, tangent: convert(tangent, saved.dtype, saved.order)
convert.definition.vmap = _convert_batch
convert.definition.sharding = lambda input, *_: broadcasting([input])


def _converted(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad if grad.dtype == dtype else convert(grad, dtype)


@op
def copy_as(dst: Tensor, src: Tensor) -> Tensor:
    """The values of `src`, with the shape, strides and dtype of `dst`, which is never read."""
    if broadcast_shape((dst, src)) != dst.shape:
        raise RuntimeError(
            f"copy_: output with shape {list(dst.shape)} doesn't match the broadcast shape: "
            f"a source of shape {list(src.shape)} does not fit"
        )
    return empty_result(dst.shape, [dst], dst.dtype)


@launches.on_each_backend(copy_as, _COPY)
def _(backend: str, out: Tensor, dst: Tensor, src: Tensor) -> None:
    launch_copy(backend, out, src)


@copy_as.save
def _(out: Tensor, dst: Tensor, src: Tensor) -> dict[str, Any]:
    return {"shape": out.shape, "dtype": out.dtype, "source_shape": src.shape}


@copy_as.backward
def _(saved: Saved, grad: Tensor) -> Tensors:
    of_dst = grad.new_zeros(()).expand(grad.shape) if "dst" in saved.needs_grad else None
    if (dtype := saved.needs_grad.get("src")) is None:
        return of_dst, None
    # PyTorch sums over the repeats, in the wider dtype. It converts as it reads, with no copy.
    shape = saved.source_shape
    repeats = [d for d in range(-grad.dim(), 0) if d < -len(shape) or shape[d] != grad.shape[d]]
    if repeats:
        wide = torch.promote_types(grad.dtype, dtype)
        grad = grad.sum(repeats, keepdim=True, dtype=wide).view(shape)
    return of_dst, _converted(grad, dtype)


def _copy_tangent(saved: Saved, of_dst: Any, of_src: Any) -> Tensor | None:
    if not (saved.dtype.is_floating_point or saved.dtype.is_complex):
        return None
    if of_src is None:
        return torch.zeros_like(of_dst)
    return convert(of_src.expand(saved.shape), saved.dtype)


copy_as.definition.jvp = _copy_tangent
copy_as.definition.sharding = lambda dst, src: broadcasting([dst, src])


@public
def copy_(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Write `src` into `dst`, broadcasting it and converting its dtype, and return `dst`.

    Both must be on one device, and must not overlap unless they are the same view.
    """
    to, source = dtype_of("copy_", dst, launches.DTYPES), dtype_of("copy_", src, launches.DTYPES)
    if source.is_complex and not to.is_complex and to != torch.bool:
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=3)
    return invoke(copy_as, dst, src, inplace=True, saves_input=False)


@public
def contiguous(
    input: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> torch.Tensor:
    """Return `input` if it is already dense in `memory_format`, and otherwise a copy that is."""
    dtype = dtype_of("contiguous", input)
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"contiguous: {memory_format!r} is not a torch.memory_format")
    order = _ORDERS.get(memory_format) or tuple(reversed(range(input.dim())))
    if len(order) != input.dim():
        name = str(memory_format).removeprefix("torch.")
        raise RuntimeError(f"contiguous: required rank {len(order)} tensor to use {name} format")
    # vmap cannot answer this question for channels_last, and a copy is never wrong.
    answerable = memory_format not in _ORDERS or not in_transform()
    if answerable and input.is_contiguous(memory_format=memory_format):
        return input
    if memory_format == torch.preserve_format:
        raise RuntimeError("preserve memory format is unsupported by the contiguous operator")
    return convert(input, dtype, order)
