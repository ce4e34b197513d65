"""The layout planner: from shapes and strides to the simplest walk that visits every element."""

from collections.abc import Sequence
from typing import Any

import torch

from ..backends.plans import Layout, Operand, Tensors

Shape = Sequence[int]


def broadcast_shape(tensors: Tensors) -> tuple[int, ...]:
    """Return the shape that the tensors broadcast to."""
    shapes = [tensor.shape for tensor in tensors if tensor is not None]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {dim}: the shapes do not broadcast"
                )
    return tuple(result)


def broadcast_strides(tensor: torch.Tensor, shape: Shape) -> tuple[int, ...]:
    """Return strides that stretch `tensor` over `shape`: 0 wherever it repeats."""
    missing = len(shape) - tensor.dim()
    own = zip(tensor.shape, tensor.stride(), shape[missing:], strict=True)
    return (0,) * missing + tuple(stride if size == full else 0 for size, stride, full in own)


def stride_order(shape: Shape, strides: Sequence[Shape]) -> list[int]:
    """Order the dimensions from fastest to slowest. The first operand with an opinion decides."""

    def slower(a: int, b: int) -> bool | None:
        for stride in strides:
            if stride[a] == 0 or stride[b] == 0:
                continue  # A broadcast dimension has no place in memory.
            if stride[a] != stride[b]:
                return stride[a] > stride[b]
            if shape[a] > shape[b]:
                return True
        return None

    # "No opinion" is not an ordering, so `sorted` cannot do this. Exchanging in this sequence
    # settles the undecided pairs as PyTorch settles them.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            verdict = slower(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is not None:
                break
    return order


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Return strides without gaps for dimensions in `order`, by default the last one fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)  # type: ignore[assignment]
    return tuple(strides)


def output_strides(shape: Shape, inputs: Tensors) -> tuple[int, ...]:
    """Choose a result's strides as PyTorch does: dense, in the inputs' order of dimensions."""
    inputs = [tensor for tensor in inputs if tensor is not None]
    if all(tensor.shape == shape and tensor.is_contiguous() for tensor in inputs):
        return dense_strides(shape)
    return dense_strides(shape, stride_order(shape, [broadcast_strides(t, shape) for t in inputs]))


def describe(
    tensor: torch.Tensor | None, shape: Shape, absent: float = 0.0, role: Any = "value"
) -> Operand:
    """Describe a tensor as an operand over `shape`. None becomes the constant `absent`."""
    if tensor is None:
        return Operand(torch.float32, (0,) * len(shape), constant=float(absent), role=role)
    strides = broadcast_strides(tensor, shape)
    return Operand(tensor.dtype, strides, tensor.is_neg(), tensor.is_conj(), role=role)


def merge(
    shape: Shape, order: Sequence[int], operands: Sequence[Operand]
) -> list[tuple[int, tuple[int, ...]]]:
    """Return (size, every operand's stride) for the dimensions in `order`, joining neighbours.

    Two dimensions act as one if, in every operand, a step in the slower one lands just where the
    faster one ends.
    """
    dims: list[tuple[int, tuple[int, ...]]] = []
    for dim in order:
        strides = tuple(operand.strides[dim] for operand in operands)
        if shape[dim] == 1:
            continue
        if dims and strides == tuple(dims[-1][0] * stride for stride in dims[-1][1]):
            dims[-1] = (dims[-1][0] * shape[dim], dims[-1][1])
        else:
            dims.append((shape[dim], strides))
    return dims or [(1, (0,) * len(operands))]


def plan(
    shape: Shape, inputs: Sequence[Operand], outputs: Sequence[Operand], dtype: torch.dtype
) -> Layout:
    """Plan an elementwise launch: walk in the outputs' memory order, and pick a traversal."""
    order = stride_order(shape, [operand.strides for operand in (*outputs, *inputs)])
    dims = merge(shape, order, (*inputs, *outputs))
    if len(dims) == 1 and set(dims[0][1]) <= {0, 1}:
        return Layout("dense", *_regroup(dims, inputs, outputs), dtype)
    for k in range(len(inputs)):
        # Walking along dimension 0 jumps through an input whose neighbours lie along another.
        nearer = [d for d, (_, strides) in enumerate(dims) if 0 < strides[k] < dims[0][1][k]]
        if nearer:
            dims.insert(1, dims.pop(min(nearer, key=lambda d: dims[d][1][k])))
            return Layout("tiled", *_regroup(dims, inputs, outputs), dtype)
    return Layout("strided", *_regroup(dims, inputs, outputs), dtype)


def plan_rows(
    shape: Shape,
    along: Sequence[int],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    dtype: torch.dtype,
) -> Layout:
    """Plan a launch over rows that run along the dimensions `along`, which keep their order."""
    operands = (*inputs, *outputs)
    order = stride_order(shape, [operand.strides for operand in operands])
    columns = merge(shape, sorted(along, reverse=True), operands)
    rows = merge(shape, [dim for dim in order if dim not in along], operands)
    return Layout("rows", *_regroup(columns + rows, inputs, outputs), dtype, len(columns))


def _regroup(
    dims: list[tuple[int, tuple[int, ...]]], inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> tuple[tuple[int, ...], tuple[Operand, ...], tuple[Operand, ...]]:
    """Turn a list of dimensions back into sizes, inputs and outputs."""
    operands = tuple(
        operand._replace(strides=tuple(strides[k] for _, strides in dims))
        for k, operand in enumerate((*inputs, *outputs))
    )
    return tuple(size for size, _ in dims), operands[: len(inputs)], operands[len(inputs) :]
