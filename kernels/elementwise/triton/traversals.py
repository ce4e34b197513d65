"""The elementwise kernels. Each works out a block of offsets, and calls the op's function there.

`pointers` lists the inputs and then the outputs. FUNCTION is the op's `@triton.jit` function, and
a, b, c and d are its scalars.
"""

import triton
import triton.language as tl

from ...backends.triton.helpers import coordinates
from .access import load, multiples, offset, store, unpack


def _name(specialization):
    """Name the compiled kernel after its op, for profilers."""
    return next(c.name for c in specialization.constants.values() if hasattr(c, "operands"))


# Triton compiles again when an integer becomes 1 or a multiple of 16, unless it is told not to.
kernel = triton.jit(do_not_specialize=["count", "divisor", "a", "b", "c", "d"], repr=_name)


@triton.jit
def evaluate(
    pointers, offsets, mask, row_mask, scalars, FUNCTION: tl.constexpr, PLAN: tl.constexpr
):
    """Load the inputs, and return the function's result for each output."""
    values = ()
    for k in tl.static_range(PLAN.inputs):
        if PLAN.operands[k].varies_by_column:
            values += (load(pointers[k], offsets[k], mask, PLAN, k),)
        else:  # One load serves a whole row of the block.
            values += (load(pointers[k], offsets[k], row_mask, PLAN, k),)
    results = FUNCTION(*values, *scalars)
    if len(pointers) == PLAN.inputs + 1:
        results = (results,)
    else:
        tl.static_assert(
            not isinstance(results, tl.tensor) and len(results) == len(pointers) - PLAN.inputs,
            "a backward function must return a tuple, with one gradient for each input",
        )
    return results


@triton.jit
def apply(
    pointers, offsets, mask, row_mask, divisor, scalars, FUNCTION: tl.constexpr, PLAN: tl.constexpr
):
    """Evaluate the function on one block, and store its results or their total."""
    results = evaluate(pointers, offsets, mask, row_mask, scalars, FUNCTION, PLAN)
    if PLAN.total:
        store_total(pointers[PLAN.inputs], results[0], mask, divisor, PLAN)
    else:
        for k in tl.static_range(PLAN.inputs, len(pointers)):
            store(pointers[k], offsets[k], mask, results[k - PLAN.inputs], PLAN, k)


@triton.jit
def store_total(pointer, terms, mask, divisor, PLAN: tl.constexpr):
    """Write this program's sum to an address of its own. No atomics, so the order never varies."""
    # Broadcast operands give one term for many lanes, and each lane has to count.
    terms = terms + tl.zeros((PLAN.rows, PLAN.columns), terms.dtype)
    if mask is not None:
        terms = tl.where(mask, terms, 0)
    total = tl.sum(terms)
    if divisor != 1:
        total = (total.to(tl.float64) / divisor.to(tl.float64)).to(total.dtype)
    store(pointer, tl.program_id(0), None, total, PLAN, PLAN.inputs)


@kernel
def dense(
    pointers, geometry, count: tl.int64, divisor: tl.int64,
    a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, FUNCTION: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """Every operand is one run of memory in the same order, so the index is the offset."""
    scalars, count = unpack((a, b, c, d), PLAN), count.to(PLAN.index)
    start = tl.program_id(0).to(PLAN.index) * PLAN.columns
    index = start + tl.arange(0, PLAN.columns)[None, :]
    offsets = [index for _ in pointers]
    # A mask that could end anywhere forces one element a load. Only the last block needs one.
    if start + PLAN.columns <= count:
        apply(pointers, offsets, None, None, divisor, scalars, FUNCTION, PLAN)
    else:
        apply(pointers, offsets, index < count, index < count, divisor, scalars, FUNCTION, PLAN)


@triton.jit
def run_offsets(run, sizes, strides, PLAN: tl.constexpr):
    """Return where each run starts in each operand. A run is a few neighbouring elements."""
    place = coordinates(run, sizes)
    starts = ()
    for k in tl.static_range(len(strides)):
        # The strides come divided by the alignment. Multiplying here shows it to the compiler.
        starts += (offset(place, strides[k]) * PLAN.operands[k].alignment,)
    return starts


@triton.jit
def along_runs(starts, steps, PLAN: tl.constexpr):
    """Return the offset of every element of the runs that begin at `starts`."""
    offsets = ()
    for k in tl.static_range(len(starts)):
        at = starts[k]
        if PLAN.operands[k].varies_by_column:
            at = at + tl.arange(0, PLAN.columns)[None, :].to(PLAN.index) * steps[k]
        offsets += (at,)
    return offsets


@kernel
def strided(
    pointers, geometry, count: tl.int64, divisor: tl.int64,
    a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, FUNCTION: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """Any strides. Short runs along the fastest dimension share one round of divisions."""
    sizes, strides, steps = geometry
    run = tl.program_id(0).to(PLAN.index) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    offsets = along_runs(run_offsets(run, sizes, strides, PLAN), steps, PLAN)
    mask = run < count.to(PLAN.index)
    apply(pointers, offsets, mask, mask, divisor, unpack((a, b, c, d), PLAN), FUNCTION, PLAN)


@kernel
def tiled(
    pointers, geometry, count: tl.int64, divisor: tl.int64,
    a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, FUNCTION: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """Operands that disagree on the fastest dimension: a tile is contiguous both ways."""
    tiles, strides, sizes = geometry
    width, height = multiples(sizes, PLAN, len(pointers))
    tile = coordinates(tl.program_id(0).to(PLAN.index), tiles)
    column = tile[0] * PLAN.columns + tl.arange(0, PLAN.columns)[None, :]
    row = tile[1] * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    offsets = ()
    for k in tl.static_range(len(pointers)):
        steps = multiples(strides[k], PLAN, k)
        at = offset((row,) + tile[2:], steps[1:])
        if PLAN.operands[k].varies_by_column:
            at = at + column * steps[0]
        offsets += (at,)
    mask, scalars = (column < width) & (row < height), unpack((a, b, c, d), PLAN)
    apply(pointers, offsets, mask, row < height, divisor, scalars, FUNCTION, PLAN)


@kernel
def summed(
    pointers, geometry, count: tl.int64, divisor: tl.int64,
    a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, FUNCTION: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """Some outputs keep only some dimensions, and sum over the others: a broadcast's gradient.

    A program owns a few kept runs, and loops over one share of the summed runs with the sums in
    registers. Each share has a row of `count` partial sums. Other outputs are stored as usual.
    """
    kept_sizes, kept_strides, summed_sizes, summed_strides, steps, kept, terms, share = geometry
    TERMS: tl.constexpr = PLAN.rows // PLAN.kept
    program, tiles = tl.program_id(0).to(PLAN.index), tl.cdiv(kept, PLAN.kept)
    first_kept, first_term = program % tiles * PLAN.kept, program // tiles * share
    # Neighbouring lanes go along the dimension in which the runs are neighbours in memory.
    lane = tl.arange(0, PLAN.rows)[:, None]
    own = first_kept + (lane // TERMS if PLAN.sums_runs else lane % PLAN.kept)
    lane_term = lane % TERMS if PLAN.sums_runs else lane // PLAN.kept
    own_starts = run_offsets(own, kept_sizes, kept_strides, PLAN)

    scalars = unpack((a, b, c, d), PLAN)
    sums = [tl.zeros((PLAN.rows, PLAN.columns), PLAN.compute) for _ in pointers]
    for start in range(0, share, TERMS):
        term = first_term + start + lane_term
        term_starts, starts = run_offsets(term, summed_sizes, summed_strides, PLAN), ()
        for k in tl.static_range(len(pointers)):
            starts += (own_starts[k] + term_starts[k],)
        offsets, mask = along_runs(starts, steps, PLAN), (own < kept) & (term < terms)
        results = evaluate(pointers, offsets, mask, mask, scalars, FUNCTION, PLAN)
        updated = sums[: PLAN.inputs]
        for k in tl.static_range(PLAN.inputs, len(pointers)):
            if PLAN.operands[k].summed:
                updated += (sums[k] + tl.where(mask, results[k - PLAN.inputs], 0),)
            else:
                store(pointers[k], offsets[k], mask, results[k - PLAN.inputs], PLAN, k)
                updated += (sums[k],)
        sums = updated

    own = first_kept + tl.arange(0, PLAN.kept)[:, None]
    offsets = along_runs(run_offsets(own, kept_sizes, kept_strides, PLAN), steps, PLAN)
    for k in tl.static_range(PLAN.inputs, len(pointers)):
        if PLAN.operands[k].summed:
            if PLAN.sums_runs:
                of_runs = tl.reshape(tl.sum(sums[k], axis=1), (PLAN.kept, TERMS))
                total = tl.sum(of_runs, axis=1, keep_dims=True)
            else:
                total = tl.sum(tl.reshape(sums[k], (TERMS, PLAN.kept, PLAN.columns)), axis=0)
            store(pointers[k] + program // tiles * count, offsets[k], own < kept, total, PLAN, k)


@triton.jit
def identity(x):
    return x
