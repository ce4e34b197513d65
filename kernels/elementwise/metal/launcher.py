"""Launch the Metal traversals. The same code serves a Mac and the host build."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...backends import metal
from ...runtime.strides import Tensors
from ..functions import Function
from ..layout import Launch, Layout, Operand, as_stored
from . import library

IDENTITY = Function("identity", None, "template <typename T> T identity(T x) { return x; }")

# These three agree with the constants and enums of access.metal and traversals.metal.
BUFFERS = 7
PER_THREAD = 4
FORMATS = [torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8, torch.int8]
FORMATS += [torch.int16, torch.int32, torch.int64, torch.complex64]

GROUP = 256  # Threads in a threadgroup: well under any kernel's limit.
TERMS_PER_GROUP = 16 * GROUP
TERMS_PER_THREAD = 128


def elementwise(function: Function, layout: Layout) -> Launch:
    """Bind an elementwise function. Tiled layouts take the strided kernel."""
    dtype, count = layout.dtype, math.prod(layout.sizes)
    if dtype in metal.TYPES and all(o == Operand(dtype, (1,)) for o in layout.operands):
        name, threads = f"dense_{metal.TYPES[dtype]}", -(-count // PER_THREAD)
    else:
        name, threads = "strided", count
    return _bind(library.source(function, layout, None), name, layout, _table(layout), threads)


def total(function: Function, layout: Layout, divisor: int) -> tuple[Launch, int]:
    """Bind a reduction, and say how many partial sums it writes."""
    groups = -(-math.prod(layout.sizes) // TERMS_PER_GROUP)
    table = _table(layout, share=TERMS_PER_GROUP, divisor=divisor)
    source = library.source(function, layout, "total")
    return _bind(source, "total", layout, table, groups * GROUP), groups


def summed(function: Function, layout: Layout) -> tuple[Launch, int]:
    """Bind a function with summed outputs, and say how many partial sums each sum is left in."""
    kept_dims, summed_dims = layout.kept_and_summed()
    kept, terms = (math.prod(layout.sizes[d] for d in dims) for dims in (kept_dims, summed_dims))
    splits = -(-terms // TERMS_PER_THREAD)
    table = _table(layout, kept_dims + summed_dims, len(kept_dims), splits)
    source, terms_are_neighbours = library.source(function, layout, "summed"), summed_dims[0] == 0
    return _bind(source, "summed", layout, table, kept * splits, kept, terms_are_neighbours), splits


def _table(
    layout: Layout, order: Sequence[int] = (), kept_dims: int = 0, share: int = 0, divisor: int = 1
) -> list[int]:
    """Describe the layout as access.metal reads it, with its dimensions in `order`."""
    count, order = math.prod(layout.sizes), order or range(len(layout.sizes))
    metal.refuse_too_many(count)
    table = [count, FORMATS.index(layout.dtype), divisor, len(order), kept_dims, share]
    table += [layout.sizes[dim] for dim in order]
    for o in layout.operands:
        format = len(FORMATS) if o.absent else FORMATS.index(o.dtype)
        table += [format, int(o.negated), int(o.conjugated), int(o.summed)]
        table += [o.strides[dim] for dim in order]
    return table


def _bind(
    source: str, name: str, layout: Layout, table: list[int], threads: int, *more: Any
) -> Launch:
    kernel = getattr(metal.compiled(source), f"traverse_{name}")
    kind = int if library.value_type(layout.dtype) == "long" else float

    def launch(tensors: Tensors, scalars: Sequence[float]) -> None:
        buffers = [as_stored(tensors[0] if tensor is None else tensor) for tensor in tensors]
        buffers += buffers[:1] * (BUFFERS - len(buffers))
        # A list's first element decides its type on the device, and an empty one is an error.
        numbers = [kind(scalar) for scalar in scalars or [0]]
        kernel(*buffers, table, numbers, *more, threads=threads, group_size=min(threads, GROUP))

    return launch
