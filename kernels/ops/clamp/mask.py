"""clamp that saves one bit an element for backward, for scalar bounds on a dense input."""

from collections.abc import Sequence
from typing import Any

import torch

from ...backends.plans import Launch, Layout, Operand, Scalars, Tensors
from ...runtime import launches, layout
from ...runtime.op import Op, Options, Saved, Spec
from ...runtime.sources import Sources
from ..copy.op import bind_copy

_sources = Sources(__package__, "mask_kernel")
_METAL = "#include <metal_stdlib>\nusing namespace metal;\n"
_METAL += Sources(__package__).metal + _sources.metal


def dense_order(input: torch.Tensor) -> Sequence[int] | None:
    """Return the input's dimensions, fastest first, if it fills its memory without gaps."""
    if input.is_neg() or input._is_zerotensor():
        return None
    if input.is_contiguous():
        return range(input.dim() - 1, -1, -1)
    order = layout.stride_order(input.shape, [input.stride()])
    return order if _lies_as(input, layout.dense_strides(input.shape, order)) else None


def _lies_as(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in dims)


def _bind(backend: str, name: str, like: torch.Tensor) -> Launch:
    """Bind one of the two kernels. Its launch takes a source, a destination and the mask."""
    count, dtype = like.numel(), like.dtype
    if count == 0:
        return launches.nothing
    if backend == "metal":
        from ...backends.metal import launcher, library

        launcher.refuse_too_many(count)
        shader = getattr(library.compiled(_METAL), f"{name}_{library.DENSE_TYPES['float'][dtype]}")
        return lambda tensors, scalars: shader(
            *tensors, count, [float(scalar) for scalar in scalars], threads=(count + 7) // 8
        )
    from ...backends.triton.kernel import Kernel, plan_for
    from ...backends.triton.launcher import block_size
    from .mask_kernel import by_bytes

    operand = Operand(dtype, (1,))
    dense = Layout("dense", (count,), (operand,), (operand,), dtype)
    function, block = _sources.function(name, 4), block_size(dense, 2048)
    plan = plan_for(function, dense, block // 8, 8)
    return Kernel(by_bytes, function.triton, plan, -(-count // block), 4, count=count)


class MaskingClamp(Op):
    """input -> (result, mask). Options: the dtype, then the input's dimensions, fastest first."""

    keeps_input = False

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        shape, (dtype, *order) = tensors[0].shape, options
        mask = Spec(((tensors[0].numel() + 7) // 8,), (1,), torch.uint8)
        return [Spec(shape, layout.dense_strides(shape, order), dtype), mask]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        return _bind_in_order(backend, "mask_forward", tensors[0], outputs[0])

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return outputs[1:]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        return saved.run(_BACKWARD, (grads[0], *saved.tensors), saved.call.options)

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        return self.backward(saved, tangents)


class MaskedGradient(MaskingClamp):
    """(grad, mask) -> grad where the mask is set. It is linear, and its own derivative."""

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        return super().specs(tensors, options)[:1]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        launch = _bind_in_order(backend, "mask_backward", tensors[0], outputs[0])
        return lambda tensors, scalars: launch((tensors[0], tensors[2], tensors[1]), scalars)

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return tensors[1:]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        return *super().backward(saved, grads), None

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        return super().backward(saved, tangents)


def _bind_in_order(backend: str, name: str, source: torch.Tensor, result: torch.Tensor) -> Launch:
    """The bits are in the result's memory order. A source in another is first copied into it."""
    launch = _bind(backend, name, result)
    if _lies_as(source, result.stride()) and not source.is_neg():
        return launch
    copy = bind_copy(backend, source, result)

    def reordering(tensors: Tensors, scalars: Scalars) -> None:
        copy(tensors[:2], ())
        launch((tensors[1], *tensors[1:]), scalars)

    return reordering


FORWARD, _BACKWARD = MaskingClamp("clamp_mask", 1, 2), MaskedGradient("clamp_mask_backward", 2, 1)
