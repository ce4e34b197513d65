"""clamp that saves one bit an element for backward, for scalar bounds on a dense input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import metal, triton
from ...runtime.op import op
from ...runtime.private import in_jit_trace, is_zero_tensor
from ...runtime.saved import Saved
from ...runtime.sharding import broadcasting
from ...runtime.strides import dense_strides, stride_order
from ..copy.op import launch_copy
from .bounds import kernel_bounds

_kernel = triton.load(__package__, "mask_kernel")
_METAL = metal.read(__package__, "kernel.metal") + metal.read(__package__, "mask_kernel.metal")


def dense_order(input: Tensor) -> list[int] | None:
    """Return the input's dimensions, fastest first, if it fills its memory without gaps."""
    if input.is_neg() or is_zero_tensor(input) or in_jit_trace():  # A trace fits any layout.
        return None
    if input.is_contiguous():
        return list(reversed(range(input.dim())))
    order = stride_order(input.shape, [input.stride()])
    return order if _lies_as(input, dense_strides(input.shape, order)) else None


def _lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in dims)


def _in_order(backend: str, source: Tensor, result: Tensor) -> Tensor:
    """The bits are in the result's memory order. A source in another is first copied into it."""
    if _lies_as(source, result.stride()) and not source.is_neg():
        return source
    launch_copy(backend, result, source)
    return result


def _launch_triton(
    kernel: Any, source: Tensor, result: Tensor, mask: Tensor, *bounds: float
) -> None:
    # The interpreter pays by the program, so it gets larger blocks.
    size = 2048 if triton.gpu() == triton.INTERPRETER else 256
    source = _in_order("triton", source, result)
    kernel[(-(-len(mask) // size),)](source, result, mask, result.numel(), *bounds, BYTES=size)


def _launch_metal(name: str, source: Tensor, result: Tensor, mask: Tensor, *bounds: float) -> None:
    metal.refuse_too_many(result.numel())
    kernel = getattr(metal.library(_METAL, Element=result.dtype), name)
    source = _in_order("metal", source, result)
    kernel(source, result, mask, result.numel(), *bounds, threads=len(mask))


@op(auxiliary=1)
def clamp_mask(
    input: Tensor, low: float, high: float, has_low: int, has_high: int, order: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the result, with its dimensions in `order`, and the mask."""
    result = input.new_empty_strided(input.shape, dense_strides(input.shape, order))
    return result, input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


@clamp_mask.triton
def _(out: tuple[Tensor, Tensor], input: Tensor, *args: Any) -> None:
    bounds = kernel_bounds("triton", input.dtype, *args[:4])
    _launch_triton(_kernel.mask_forward, input, *out, *bounds)


@clamp_mask.metal
def _(out: tuple[Tensor, Tensor], input: Tensor, *args: Any) -> None:
    _launch_metal("mask_forward", input, *out, *kernel_bounds("metal", input.dtype, *args[:4]))


@op
def clamp_mask_backward(grad: Tensor, mask: Tensor, order: Sequence[int]) -> Tensor:
    """Return `grad` where the mask is set. That is linear, and so it is its own derivative."""
    return grad.new_empty_strided(grad.shape, dense_strides(grad.shape, order))


@clamp_mask_backward.triton
def _(out: Tensor, grad: Tensor, mask: Tensor, order: Sequence[int]) -> None:
    _launch_triton(_kernel.mask_backward, grad, out, mask)


@clamp_mask_backward.metal
def _(out: Tensor, grad: Tensor, mask: Tensor, order: Sequence[int]) -> None:
    _launch_metal("mask_backward", grad, out, mask)


def _through_mask(saved: Saved, grad: Tensor, *others: None) -> Tensor:
    return clamp_mask_backward(grad, saved.mask, saved.order)


clamp_mask.save(lambda out, *args: {"mask": out[1]})
clamp_mask.backward(_through_mask)
clamp_mask_backward.save(lambda out, grad, mask, order: {"mask": mask})
clamp_mask_backward.backward(lambda saved, grad: (_through_mask(saved, grad), None))
clamp_mask.definition.jvp = clamp_mask_backward.definition.jvp = _through_mask
clamp_mask.definition.sharding = lambda input, *_: broadcasting([input])
clamp_mask_backward.definition.lazy_bits = True  # `_in_order` applies a neg bit as it copies.
clamp_mask.definition.replayable = clamp_mask_backward.definition.replayable = True
