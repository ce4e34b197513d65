"""One piece of work that several implementations can do, and the fewest bytes that it moves."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Call = Callable[[], tuple[Tensor, ...]]

SECTOR = 32  # The fewest bytes that a GPU fetches from memory at once.


def tensors(values: Any) -> tuple[Tensor, ...]:
    """Return the tensors among a function's arguments or results."""
    values = values if isinstance(values, tuple | list) else (values,)
    return tuple(value for value in values if isinstance(value, Tensor))


def duplicate(value: Any) -> Any:
    """Copy a tensor with its strides and offset, which `clone` would tidy up."""
    if not isinstance(value, Tensor):
        return value
    source = value.detach().resolve_neg()
    stored = source.conj() if source.is_conj() else source
    memory = stored.as_strided((source.untyped_storage().nbytes() // source.itemsize,), (1,), 0)
    copy = (
        memory.clone().as_strided(source.shape, source.stride(), source.storage_offset()).detach()
    )
    return copy.conj() if source.is_conj() else copy


def footprint(operands: Iterable[Tensor]) -> int:
    """Count the bytes of one pass: a broadcast element once, and a sector that is touched whole."""
    total = 0
    for tensor in operands:
        spans = [(n, s) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s and n != 1]
        step = min((stride for _, stride in spans), default=1) * tensor.element_size()
        total += math.prod(size for size, _ in spans) * min(step, SECTOR)
    return total


@dataclass(frozen=True)
class Job:
    """Arguments, and for a backward pass the arguments to differentiate and the gradients sent."""

    inputs: tuple[Any, ...]
    wrt: tuple[int, ...] = ()
    gradients: tuple[Tensor | None, ...] = ()

    def copy(self) -> "Job":
        """Some implementations overwrite their inputs, so each gets its own."""
        inputs, gradients = map(duplicate, self.inputs), map(duplicate, self.gradients)
        return replace(self, inputs=tuple(inputs), gradients=tuple(gradients))

    def with_backward(
        self, wrt: tuple[int, ...], outputs: tuple[Tensor, ...], generator: torch.Generator
    ) -> "Job":
        """Add a random gradient in the layout of each output. A loss gets 1, as in training."""

        def gradient(output: Tensor) -> Tensor | None:
            if not (output.is_floating_point() or output.is_complex()):
                return None
            if output.dim() == 0:
                return torch.ones_like(output)
            return torch.empty_like(output).normal_(generator=generator)

        return replace(self, wrt=wrt, gradients=tuple(map(gradient, outputs)))

    def call(self, fn: Function) -> Call:
        """Return a function that does the whole job with `fn`, and returns all that it computed."""
        if not self.wrt:
            return lambda: tensors(fn(*self.inputs))

        def both() -> tuple[Tensor, ...]:
            outputs, backward = self.forward(fn)
            return (*(output.detach() for output in outputs), *backward(False))

        return both

    def forward(
        self, fn: Function
    ) -> tuple[tuple[Tensor, ...], Callable[[bool], tuple[Tensor, ...]]]:
        """Run forward, and return its outputs with a function of `retain_graph` for backward."""
        # New leaves belong to the current stream. One from another stream would break a capture.
        inputs = [
            value.detach().requires_grad_() if index in self.wrt else value
            for index, value in enumerate(self.inputs)
        ]
        with torch.enable_grad():
            outputs = tensors(fn(*inputs))
        roots = [
            (output, gradient)
            for output, gradient in zip(outputs, self.gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]

        def backward(retain_graph: bool) -> tuple[Tensor, ...]:
            # `backward()` would also add to `.grad`, a pass that is no part of the op.
            return torch.autograd.grad(
                [output for output, _ in roots],
                [inputs[index] for index in self.wrt],
                [gradient for _, gradient in roots],
                retain_graph=retain_graph,
                materialize_grads=True,
            )

        return outputs, backward

    def least_bytes(self, outputs: tuple[Tensor, ...]) -> int:
        """Read each input and write each output once. Backward reads the inputs again."""
        read = footprint(tensors(self.inputs))
        total = read + footprint(outputs)
        if self.wrt:
            written = sum(self.inputs[index].nbytes for index in self.wrt)
            total += footprint(tensors(self.gradients)) + read + written
        return total
