"""Choose block shapes and grids for a layout, by its kind and never by its exact sizes."""

import math
from collections.abc import Callable

import triton.language as tl
from triton import cdiv, next_power_of_2

from ...backends.triton import INTERPRETER, gpu
from ..functions import Function
from ..layout import Launch, Layout
from . import traversals
from .plan import Access, BoundKernel, access, plan_for

IDENTITY = Function("identity", traversals.identity, None)

VECTOR_BYTES = 16  # The widest load that one thread can make.


def elementwise(function: Function, layout: Layout) -> Launch:
    """Bind an elementwise function."""
    return _traversal(layout)(function, layout, False, 1)


def total(function: Function, layout: Layout, divisor: int) -> tuple[Launch, int]:
    """Bind a reduction, and say how many partial sums it writes."""
    kernel = _traversal(layout)(function, layout, True, divisor)
    return kernel, kernel.programs


def vector_length(layout: Layout) -> int:
    """Return how many elements of the widest streamed operand fill one load."""
    streamed = [o.dtype.itemsize for o in layout.operands if any(o.strides) and not o.summed]
    return VECTOR_BYTES // max(streamed, default=4)


def block_size(layout: Layout, on_gpu: int) -> int:
    """The interpreter pays by the program, so it gets a few large blocks, but still several."""
    if gpu() != INTERPRETER:
        return on_gpu
    return max(on_gpu, min(next_power_of_2(math.prod(layout.sizes)) // 4, 2**17))


def _dense(function: Function, layout: Layout, total: bool, divisor: int) -> BoundKernel:
    # Two loads in flight for each thread keep the memory busy, and more only cost registers.
    # A sum takes more, so that there are few partial sums.
    streamed = sum(any(operand.strides) for operand in layout.inputs)
    warps, loads = 4, 4 if total else 2 if streamed == 1 else 1
    block = 32 * warps * vector_length(layout) * loads
    (count,) = layout.sizes
    if function is IDENTITY and count > block:
        warps, block = 16, 2**15  # Finish the partial sums in one program if at all possible.
    block = block_size(layout, block)
    plan = plan_for(function, layout, 1, block, total=total)
    return BoundKernel(
        traversals.dense, function, plan, cdiv(count, block), warps, (), count, divisor
    )


def _in_runs(layout: Layout) -> tuple[int, list[int], list[list[int]], tuple[Access, ...]]:
    """Cut the fastest dimension into runs that one vectorised load can take.

    Returns a run's length, the sizes counted in runs, each operand's strides between runs divided
    by its alignment, and the operands with those alignments.
    """
    run = math.gcd(layout.sizes[0], vector_length(layout))
    strides, operands = [], []
    for operand in layout.operands:
        between_runs = (operand.strides[0] * run, *operand.strides[1:])
        alignment = math.gcd(run, *between_runs)
        strides.append([stride // alignment for stride in between_runs])
        operands.append(access(operand, alignment))
    return run, [layout.sizes[0] // run, *layout.sizes[1:]], strides, tuple(operands)


def _strided(function: Function, layout: Layout, total: bool, divisor: int) -> BoundKernel:
    warps, loads = 4, 2
    block = block_size(layout, 32 * warps * vector_length(layout) * loads)
    run, sizes, strides, operands = _in_runs(layout)
    plan = plan_for(function, layout, block // run, run, total=total, operands=operands)
    steps = tuple(operand.strides[0] for operand in layout.operands)
    geometry, runs = (tuple(sizes), tuple(map(tuple, strides)), steps), math.prod(sizes)
    programs = cdiv(runs, block // run)
    return BoundKernel(traversals.strided, function, plan, programs, warps, geometry, runs, divisor)


def _tiled(function: Function, layout: Layout, total: bool, divisor: int) -> BoundKernel:
    width, height, *outer = layout.sizes
    mixed = layout.traversal == "tiled"
    warps = 8 if mixed else 4
    area = block_size(layout, 32 * warps * 16)
    # Square for mixed formats, and otherwise wide. A short side gives its share to the other.
    if not mixed or width < 64 < height:
        rows = max(area // next_power_of_2(width), 1)
    else:
        rows = min(64, next_power_of_2(height)) if width > 64 else 64
    columns = area // rows
    tiles = (cdiv(width, columns), cdiv(height, rows), *outer)
    strides, vector = tuple(operand.strides for operand in layout.operands), vector_length(layout)
    alignments = tuple(
        tuple(1 if n % vector else vector for n in group) for group in (*strides, (width, height))
    )
    plan = plan_for(function, layout, rows, columns, total=total, alignments=alignments)
    geometry = (tiles, strides, (width, height))
    return BoundKernel(
        traversals.tiled, function, plan, math.prod(tiles), warps, geometry, 0, divisor
    )


def _traversal(layout: Layout) -> Callable[[Function, Layout, bool, int], BoundKernel]:
    """Follow the planner, except where the sizes make the other traversal cheaper."""
    if layout.traversal == "dense" or len(layout.sizes) == 1:
        return _dense if layout.traversal == "dense" else _strided
    width, height, *outer = layout.sizes
    roomy = width * height >= 1024
    if layout.traversal == "tiled":  # A large stack of tiny matrices would leave the tiles empty.
        return _tiled if roomy or math.prod(outer) <= 64 else _strided
    # Rows of odd length have no runs, and a tile spares them a division for every element.
    return _tiled if roomy and width % 4 else _strided


def summed(function: Function, layout: Layout) -> tuple[Launch, int]:
    """Bind a function with summed outputs, and say how many partial sums each sum is left in."""
    run, sizes, strides, operands = _in_runs(layout)
    kept_dims, summed_dims = layout.kept_and_summed()
    kept, terms = (math.prod(sizes[dim] for dim in dims) for dims in (kept_dims, summed_dims))
    warps, sums_runs = 16 if function is IDENTITY else 4, summed_dims[0] == 0
    lanes = block_size(layout, 32 * warps * max(run, 4)) // run
    # The block goes first along the fastest dimension, so that its loads are coalesced.
    if sums_runs:  # If that dimension is short, the next kept run lies just after it.
        across = min(lanes, max(next_power_of_2(sizes[0]), block_size(layout, 128)))
    else:
        across = lanes // min(next_power_of_2(kept), 2 if function is IDENTITY else 32)
    block_terms = min(next_power_of_2(terms), across)
    block_kept = lanes // block_terms
    # Programs share a sum until there are enough of them, but each takes at least a few blocks.
    tiles, blocks = cdiv(kept, block_kept), cdiv(terms, block_terms)
    share = max(cdiv(blocks, cdiv(32 * gpu().processors, tiles)), 8)
    splits = 1 if function is IDENTITY else cdiv(blocks, share)

    def only(dims: list[int]) -> tuple[object, ...]:
        each = [tuple(numbers[dim] for dim in dims) for numbers in (sizes, *strides)]
        return (each[0], tuple(each[1:])) if dims else ((1,), ((0,),) * len(strides))

    steps = tuple(operand.strides[0] for operand in layout.operands)
    share_terms = cdiv(blocks, splits) * block_terms
    geometry = (*only(kept_dims), *only(summed_dims), steps, kept, terms, share_terms)
    options = {"operands": operands, "kept": tl.constexpr(block_kept), "sums_runs": sums_runs}
    plan = plan_for(function, layout, lanes, run, **options)
    count = math.prod(layout.sizes[dim] for dim in kept_dims)
    kernel = BoundKernel(traversals.summed, function, plan, tiles * splits, warps, geometry, count)
    return kernel, splits
