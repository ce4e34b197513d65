"""copy_ and contiguous."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ...backends.plans import Launch, Tensors
from ...runtime import launches, layout, library
from ...runtime.arguments import dtype_of
from ...runtime.calls import invoke
from ...runtime.op import Call, Op, Options, Saved, Spec
from ...runtime.public import public
from ...runtime.sources import Sources

_COPY = Sources(__package__).function("copy")
_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}
_ORDERS = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}


def bind_copy(backend: str, source: torch.Tensor, destination: torch.Tensor) -> Launch:
    """Bind a copy. Its launch takes the source and the destination as its last two tensors."""
    bits = _BITS.get(source.dtype)
    if source.dtype != destination.dtype or source.is_neg() or destination.is_neg():
        bits = None

    # With nothing to convert, move floats as integers: NaN payloads and subnormals then survive.
    if bits:
        source, destination = source.detach().view(bits), destination.detach().view(bits)
    launch = launches.elementwise(backend, _COPY, [source], [destination], source.dtype)
    return lambda tensors, scalars: launch(tensors[-2:], scalars)


class Convert(Op):
    """input -> its values in another dtype. Further options: the dimensions, fastest first."""

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        shape, (dtype, *order) = tensors[0].shape, options
        order = order or layout.stride_order(shape, [tensors[0].stride()])
        return [Spec(shape, layout.dense_strides(shape, order), dtype)]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        return bind_copy(backend, tensors[-1], outputs[0])

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return ()

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        return [_converted(saved, grads[0], saved.inputs[-1][1])]

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        return saved.run(self, tangents, saved.call.options)

    def batch(self, call: Call, tensors: Tensors, dims: Sequence[Any], size: int) -> Tensors:
        dtype, *order = call.options
        options = (dtype, *[dim + 1 for dim in order], 0) if order else (dtype,)
        return library.apply(
            Call(self, call.backend, (), options), [tensors[0].movedim(dims[0], 0)]
        )


class Copy(Convert):
    """(dst, src) -> src's values with dst's shape, strides and dtype. dst is never read."""

    keeps_input = False
    batch = Op.batch

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        dst, src = tensors
        if layout.broadcast_shape(tensors) != dst.shape:
            raise RuntimeError(
                f"copy_: output with shape {list(dst.shape)} doesn't match the broadcast shape: "
                f"a source of shape {list(src.shape)} does not fit"
            )
        return [Spec(dst.shape, layout.output_strides(dst.shape, [dst]), dst.dtype)]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        (grad,), (shape, dtype) = grads, saved.inputs[1]
        return (
            grad.new_zeros(()).expand(grad.shape) if saved.needs[0] else None,
            _converted(saved, grad, dtype).sum_to_size(shape) if saved.needs[1] else None,
        )

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        (shape, dtype), (of_dst, of_src) = outputs[0], tangents
        if not (dtype.is_floating_point or dtype.is_complex):
            return [None]
        if of_src is None:
            return [torch.zeros_like(of_dst)]
        return saved.run(CONVERT, [of_src.expand(shape)], (dtype,))


def _converted(saved: Saved, grad: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return grad if grad.dtype == dtype else saved.run(CONVERT, [grad], (dtype,))[0]


CONVERT, COPY = Convert("convert", 1, 1), Copy("copy", 2, 1)


@public
def copy_(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Write `src` into `dst`, broadcasting it and converting its dtype, and return `dst`.

    Both must be on one device, and must not overlap unless they are the same view.
    """
    to, source = dtype_of("copy_", dst), dtype_of("copy_", src)
    if source.is_complex and not to.is_complex and to != torch.bool:
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=3)
    return invoke(COPY, (dst, src), inplace=True)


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
    answerable = memory_format not in _ORDERS or not library.in_transform()
    if answerable and input.is_contiguous(memory_format=memory_format):
        return input
    if memory_format == torch.preserve_format:
        raise RuntimeError("preserve memory format is unsupported by the contiguous operator")
    return invoke(CONVERT, (input,), options=(dtype, *order))
