"""The layout planner: from shapes and strides to the simplest walk that visits every element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ..runtime.private import negated_view
from ..runtime.strides import Shape, Tensors, broadcast_strides, merge, stride_order

Launch = Callable[[Tensors, Sequence[float]], None]  # Takes (inputs then outputs, scalars).


class Operand(NamedTuple):
    """One input or output. Strides count elements, and follow the layout's dimensions."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    negated: bool = False
    conjugated: bool = False
    absent: bool = False  # An absent input reads as 1, and an absent output is not written.
    summed: bool = False  # An output that collects the sum over the layout's summed dimensions.


@dataclass(frozen=True)
class Layout:
    """The operands of one launch, over the fewest dimensions that describe them, fastest first."""

    traversal: Literal["dense", "strided", "tiled", "summed"]
    sizes: tuple[int, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    dtype: torch.dtype  # Inputs are converted to this, then widened for the arithmetic.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def reach(self) -> int:
        """The furthest that any operand's last element lies from its first."""
        return max(
            sum((size - 1) * stride for size, stride in zip(self.sizes, o.strides, strict=True))
            for o in self.operands
        )

    def kept_and_summed(self) -> tuple[list[int], list[int]]:
        """Return the dimensions that the summed outputs keep, and those that they sum over."""
        strides = next(output.strides for output in self.outputs if output.summed)
        dims = range(len(strides))
        return [dim for dim in dims if strides[dim]], [dim for dim in dims if not strides[dim]]


def describe(tensor: torch.Tensor | None, shape: Shape) -> Operand:
    """Describe a tensor as an operand that is broadcast to `shape`."""
    if tensor is None:
        return Operand(torch.float32, (0,) * len(shape), absent=True)
    strides = broadcast_strides(tensor, shape)
    return Operand(tensor.dtype, strides, tensor.is_neg(), tensor.is_conj())


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the numbers in memory, without the lazy negation or conjugation."""
    if tensor.is_neg():
        tensor = negated_view(tensor)
    return tensor.conj() if tensor.is_conj() else tensor


def plan(
    shape: Shape, inputs: Sequence[Operand], outputs: Sequence[Operand], dtype: torch.dtype
) -> Layout:
    """Plan an elementwise launch: walk in the outputs' memory order, and pick a traversal."""
    whole = [output for output in outputs if not output.summed]
    order = stride_order(shape, [operand.strides for operand in (*whole, *inputs)])
    dims = merge(shape, order, [operand.strides for operand in (*inputs, *outputs)])
    if len(whole) < len(outputs):
        return Layout("summed", *_regroup(dims, inputs, outputs), dtype)
    if len(dims) == 1 and set(dims[0][1]) <= {0, 1}:
        return Layout("dense", *_regroup(dims, inputs, outputs), dtype)
    for k in range(len(inputs)):
        # Walking along dimension 0 jumps through an input whose neighbours lie along another.
        nearer = [d for d, (_, strides) in enumerate(dims) if 0 < strides[k] < dims[0][1][k]]
        if nearer:
            dims.insert(1, dims.pop(min(nearer, key=lambda d: dims[d][1][k])))
            return Layout("tiled", *_regroup(dims, inputs, outputs), dtype)
    return Layout("strided", *_regroup(dims, inputs, outputs), dtype)


def _regroup(
    dims: list[tuple[int, tuple[int, ...]]], inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> tuple[tuple[int, ...], tuple[Operand, ...], tuple[Operand, ...]]:
    """Turn a list of dimensions back into sizes, inputs and outputs."""
    operands = tuple(
        operand._replace(strides=tuple(strides[k] for _, strides in dims))
        for k, operand in enumerate((*inputs, *outputs))
    )
    return tuple(size for size, _ in dims), operands[: len(inputs)], operands[len(inputs) :]
