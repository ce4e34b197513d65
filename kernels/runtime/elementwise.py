"""Ops that work on one element at a time: a forward function and a backward function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from ..backends.plans import Function, Launch, Scalars, Tensors
from . import launches, layout, library
from .op import Call, Op, Options, Saved, Spec


class Broadcasting(Op):
    """One function of broadcast inputs. The first option is the dtype that they convert to."""

    def __init__(self, name: str, function: Function, inputs: int, outputs: int) -> None:
        super().__init__(name, inputs, outputs)
        self.function = function

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        shape = layout.broadcast_shape(tensors)
        return [Spec(shape, layout.output_strides(shape, tensors), options[0])]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        return launches.elementwise(backend, self.function, tensors, outputs, options[0])

    def batch(self, call: Call, tensors: Tensors, dims: Sequence[int | None], size: int) -> Tensors:
        pairs = list(zip(tensors, dims, strict=True))
        rank = max(t.dim() - (dim is not None) for t, dim in pairs if t is not None)

        def lead(t: torch.Tensor, dim: int) -> torch.Tensor:
            return t.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - t.dim()))]

        return library.apply(call, [t if dim is None else lead(t, dim) for t, dim in pairs])


class Backward(Broadcasting):
    """(grad, *saved) -> one gradient an input. Further options: their dtypes, None to skip one.

    `derivative(*saved, *scalars)` gives the same slopes in PyTorch ops, for higher derivatives.
    """

    def __init__(
        self, name: str, function: Function, inputs: int, derivative: Callable[..., Any] | None
    ) -> None:
        super().__init__(name, function, 1 + inputs, inputs)
        self.differentiable, self.derivative = inputs, derivative

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        shape = layout.broadcast_shape(tensors)
        strides = layout.output_strides(shape, (*tensors[1:], tensors[0]))
        return [dtype and Spec(shape, strides, dtype) for dtype in options[1 : 1 + self.outputs]]

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        if self.derivative is None:
            raise NotImplementedError(
                f"{self.name} cannot be differentiated: for second derivatives, give "
                "kernels.define a `derivative`, or say that the op is `piecewise_linear`"
            )
        slopes = self.derivative(*tensors[1:], *scalars)
        return [tensors[0] * slope for slope in (slopes if self.outputs > 1 else [slopes])]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        # The outputs are linear in the incoming gradient, so this kernel is that derivative too.
        gradient, curved = None, replace(saved, needs=(False, *saved.needs[1:]))
        if saved.needs[0]:
            gradient = _along(saved, self, saved.tensors[1:], grads).to(saved.inputs[0][1])
        others = self.curvature(curved, grads) if any(curved.needs) else [None] * self.inputs
        return gradient, *others[1:]

    def curvature(self, saved: Saved, grads: Tensors) -> Tensors:
        """Return the gradients of the saved tensors: the second derivatives."""
        return super().backward(saved, grads)


class SteppedBackward(Backward):
    """The backward of a piecewise linear op. Its slopes are constant, so it needs no formula."""

    def curvature(self, saved: Saved, grads: Tensors) -> Tensors:
        pairs = zip(saved.tensors, saved.needs, strict=True)
        return [torch.zeros_like(tensor) if needed else None for tensor, needed in pairs]


class Elementwise(Broadcasting):
    """inputs -> one output of their broadcast shape."""

    def __init__(self, function: Function, backward: Backward, keeps_input: bool = True) -> None:
        super().__init__(function.name, function, backward.outputs, 1)
        self.backward_op, self.keeps_input = backward, keeps_input

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        options = (saved.call.options[0], *saved.gradient_dtypes())
        return summed_to_inputs(
            saved, saved.run(self.backward_op, (*grads, *saved.tensors), options)
        )

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        return [_along(saved, self.backward_op, saved.tensors, tangents)]


def summed_to_inputs(saved: Saved, gradients: Tensors) -> Tensors:
    """An input that broadcasting repeated collects the gradient of every repeat."""
    return [
        grad if grad is None or grad.shape == like[0] else grad.sum_to_size(like[0])
        for grad, like in zip(gradients, saved.inputs, strict=True)
    ]


def _along(saved: Saved, backward: Backward, point: Tensors, directions: Tensors) -> torch.Tensor:
    """Sum slope * direction over the inputs. Each product is just what backward computes."""
    dtype, terms = saved.call.options[0], []
    for k, direction in enumerate(directions):
        if direction is not None:
            only = [dtype if j == k else None for j in range(len(directions))]
            terms.append(saved.run(backward, (direction, *point), (dtype, *only))[k])
    return reduce(torch.add, terms)
