"""cross_entropy in Triton: loss = sum over the classes of q * (m - x + log l).

m is the row's largest logit, l is the sum of exp(x - m), and q is a class's weight times its
smoothed target probability. The target is a class index or a row of probabilities, as its dtype
says. For an index, q is `smoothing / n` of every weight, plus the rest at that one class. SPREAD
says whether there is any q beyond that class. Forward saves m, l and the sum of q for backward.

`inputs` points to the logits, the target and the class weights (or None), and `strides` has their
strides. A program takes a tile of ROWS rows by BLOCK columns, and computes in FLOAT. helpers.py
describes `shape` and the strides.
"""

import triton
import triton.language as tl

from ...backends.triton.helpers import (
    column_offset,
    offset,
    own_chunk,
    peel,
    quick_exp,
    row_length,
    row_number,
    row_offset,
    row_tile,
)


@triton.jit
def load_block(
    inputs, shape, strides, row, row_exists, column, within, smoothing, PEELED: tl.constexpr
):
    """Return a block's logits, its class weights, and its smoothed target without the one class."""
    x_ptr, target_ptr, weight_ptr = inputs
    FLOAT: tl.constexpr = smoothing.dtype
    mask = row_exists & within
    x = tl.load(x_ptr + offset(row, column, shape, strides[0], PEELED), mask, other=float("-inf"))
    weight, p = tl.full((), 1, FLOAT), smoothing / row_length(shape)
    if weight_ptr is not None:
        at = column_offset(column, shape, strides[2])
        weight = tl.load(weight_ptr + at, within, other=0).to(FLOAT)
    if target_ptr.dtype.element_ty.is_floating():
        at = offset(row, column, shape, strides[1], PEELED)
        p += (1 - smoothing) * tl.load(target_ptr + at, mask, other=0).to(FLOAT)
    return x.to(FLOAT), weight, p


@triton.jit
def load_index(inputs, shape, strides, row, row_exists, FLOAT: tl.constexpr):
    """Return each row's class index, whether that class exists, and its weight."""
    index = tl.load(inputs[1] + row_offset(row, strides[1]), row_exists, other=0).to(tl.int64)
    valid = row_exists & (index >= 0) & (index < row_length(shape))
    weight = tl.full(index.shape, 1, FLOAT)
    if inputs[2] is not None:
        at = column_offset(index, shape, strides[2])
        weight = tl.load(inputs[2] + at, valid, other=0).to(FLOAT)
    return index, valid, weight


@triton.jit
def shift_for(m):
    """Return what to subtract before exp. While all is -inf, subtracting m would give NaN."""
    return tl.where(m == float("-inf"), 0, m)


@triton.jit
def update(running, x, q, mask, SPREAD: tl.constexpr):
    """Take one more block into the online softmax, and into the sums of q and of q * (m - x)."""
    m, l, q_sum, distance = running
    new_m = tl.maximum(m, tl.max(x, axis=1, keep_dims=True))
    shift = shift_for(new_m)
    l = l * tl.exp(m - shift) + tl.sum(quick_exp(x - shift), axis=1, keep_dims=True)
    if SPREAD:
        # When m rises, every class so far is that much further from it.
        distance += q_sum * (shift - shift_for(m))
        distance += tl.sum(tl.where(mask, q * (shift - x), 0), axis=1, keep_dims=True)
        # `x == x` leaves out only a NaN, whose row is NaN anyway. Without it this sum may depend on
        # no load, and Triton then gives the whole row to every thread and compiles for minutes.
        q_sum += tl.sum(tl.where(mask & (x == x), q, 0), axis=1, keep_dims=True)
    return new_m, l, q_sum, distance


@triton.jit
def reduce_chunk(
    inputs, shape, strides, smoothing, chunk, SPREAD: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Return m, l and the two sums of `update` over this program's chunk, or the whole row."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    head, body, ends = peel(row, shape, strides[0], PEEL)
    first, last = own_chunk(chunk, body)
    zero = tl.zeros((ROWS, 1), FLOAT)
    running = tl.full((ROWS, 1), float("-inf"), FLOAT), zero, zero, zero
    for start in tl.range(first, last, BLOCK, num_stages=STAGES):
        index = start + tl.arange(0, BLOCK)[None, :]
        x, weight, p = load_block(
            inputs, shape, strides, row, row_exists, head + index, index < body, smoothing, PEEL
        )
        running = update(running, x, weight * p, index < body, SPREAD)
    if PEEL:  # The few columns before and after the body go with the first chunk.
        within = (ends < row_length(shape)) & (first == 0)
        x, weight, p = load_block(
            inputs, shape, strides, row, row_exists, ends, within, smoothing, False
        )
        running = update(running, x, weight * p, within, SPREAD)
    return running


@triton.jit
def cross_entropy_partials(
    inputs, partials_ptr, shape, strides, smoothing: tl.float64, chunk,
    SPREAD: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """For rows that are split across programs: store what `reduce_chunk` finds in each chunk."""
    smoothing = tl.full((), smoothing, FLOAT)
    running = reduce_chunk(
        inputs, shape, strides, smoothing, chunk, SPREAD, PEEL, ROWS, BLOCK, STAGES, FLOAT
    )
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    partial = partials_ptr + 4 * (row_number(row, shape) * tl.num_programs(1) + tl.program_id(1))
    for k in tl.static_range(4):
        tl.store(partial + k, running[k], row_exists)


@triton.jit
def combine_chunks(partial, exists):
    """Bring all of a row's chunks to the same maximum, and add them up."""
    ms, ls = tl.load(partial, exists, other=float("-inf")), tl.load(partial + 1, exists, other=0)
    q_sums, distances = tl.load(partial + 2, exists, other=0), tl.load(partial + 3, exists, other=0)
    m = tl.max(ms, axis=1, keep_dims=True)
    l = tl.sum(ls * tl.exp(ms - shift_for(m)), axis=1, keep_dims=True)
    distances += q_sums * (shift_for(m) - shift_for(ms))
    return m, l, tl.sum(q_sums, axis=1, keep_dims=True), tl.sum(distances, axis=1, keep_dims=True)


@triton.jit
def term_by_term(inputs, shape, strides, row, exists, smoothing, m, log_l, BLOCK: tl.constexpr):
    """Return the loss as its definition has it, from one more pass over the row."""
    loss, n = tl.zeros_like(m), row_length(shape)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        x, weight, p = load_block(
            inputs, shape, strides, row, exists, column, column < n, smoothing, False
        )
        terms = tl.where(column < n, weight * p * (m - x + log_l), 0)
        loss += tl.sum(terms, axis=1, keep_dims=True)
    return loss


@triton.jit
def cross_entropy_rows(
    inputs, losses_ptr, stats_ptr, partials_ptr, shape, strides, losses_strides, stats_strides,
    smoothing: tl.float64, ignore_index, chunk, splits,
    REDUCE: tl.constexpr, SPLITS: tl.constexpr, SPREAD: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Store each row's loss, or with REDUCE this program's sums of the losses and of their weights.

    The logits are read once: here, or by cross_entropy_partials if the rows are split.
    """
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    smoothing = tl.full((), smoothing, FLOAT)
    INDEXED: tl.constexpr = inputs[1].dtype.element_ty.is_int()
    if INDEXED:
        index, valid, weight = load_index(inputs, shape, strides, row, row_exists, FLOAT)
        at = offset(row, index, shape, strides[0])
        x_target = tl.load(inputs[0] + at, valid, other=0).to(FLOAT)
    else:
        weight = tl.full((ROWS, 1), 1, FLOAT)

    if partials_ptr is None:
        m, l, q_sum, distance = reduce_chunk(
            inputs, shape, strides, smoothing, chunk, SPREAD, PEEL, ROWS, BLOCK, STAGES, FLOAT
        )
    else:
        split = tl.arange(0, SPLITS)[None, :]
        partial = partials_ptr + 4 * (row_number(row, shape) * splits + split)
        m, l, q_sum, distance = combine_chunks(partial, row_exists & (split < splits))

    loss = distance + q_sum * tl.log(l) if SPREAD else tl.zeros((ROWS, 1), FLOAT)
    if SPREAD and (not INDEXED or inputs[2] is not None):
        # An infinite q makes one of those two parts inf * 0, where their sum need not be NaN.
        infinite = row_exists & (tl.abs(q_sum) == float("inf"))
        if tl.max(infinite.to(tl.int32)) > 0:
            again = term_by_term(
                inputs, shape, strides, row, infinite, smoothing, m, tl.log(l), BLOCK
            )
            loss = tl.where(infinite, again, loss)
    if INDEXED:
        # A kernel cannot raise, so an index out of range makes its row NaN.
        weight = tl.where(valid, weight, float("nan"))
        loss += (1 - smoothing) * weight * (m - x_target + tl.log(l))
        q_sum += (1 - smoothing) * weight
        loss = tl.where(index == ignore_index, 0, loss)
        weight = tl.where(index == ignore_index, 0, weight)

    saved = stats_ptr + row_offset(row, stats_strides)
    tl.store(saved, m, row_exists)
    tl.store(saved + 1, l, row_exists)
    tl.store(saved + 2, q_sum, row_exists)
    if REDUCE:
        sums = losses_ptr + 2 * tl.program_id(0).to(tl.int64)
        tl.store(sums, tl.sum(tl.where(row_exists, loss, 0)))
        tl.store(sums + 1, tl.sum(tl.where(row_exists, weight, 0)))
    else:
        tl.store(losses_ptr + row_offset(row, losses_strides), loss, row_exists)


@triton.jit
def cross_entropy_reduce(sums_ptr, loss_ptr, divisor_ptr, count, BLOCK: tl.constexpr):
    """One program adds up `count` pairs of sums. For a mean it divides, and saves the divisor."""
    sums = tl.zeros((BLOCK, 2), sums_ptr.dtype.element_ty)
    for start in range(0, count, BLOCK):
        pair = start + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        sums += tl.load(sums_ptr + 2 * pair + tl.arange(0, 2)[None, :], pair < count, other=0)
    loss, weight = tl.split(tl.sum(sums, axis=0))
    if divisor_ptr is not None:
        tl.store(divisor_ptr, weight)
        loss /= weight
    tl.store(loss_ptr, loss)


@triton.jit
def load_saved(saved, saved_strides, row, row_exists, FLOAT: tl.constexpr):
    """Return each row's incoming gradient, m, l and sum of q.

    `saved` points to the gradient, the statistics and the mean's divisor (or None).
    """
    grad_ptr, stats_ptr, divisor_ptr = saved
    grad = tl.load(grad_ptr + row_offset(row, saved_strides[0]), row_exists, other=0).to(FLOAT)
    if divisor_ptr is not None:
        grad /= tl.load(divisor_ptr)
    stats = stats_ptr + row_offset(row, saved_strides[1])
    m, l = tl.load(stats, row_exists), tl.load(stats + 1, row_exists)
    return grad, m, l, tl.load(stats + 2, row_exists)


@triton.jit
def write_gradients(
    inputs, saved, outputs, shape, strides, saved_strides, output_strides, row, row_exists,
    first, lane, within, smoothing, ignore_index, PEELED: tl.constexpr,
):  # fmt: skip
    """Store the gradients at the columns `first + lane`, rebuilding the probabilities there."""
    column, mask = first + lane, row_exists & within
    x, weight, p = load_block(
        inputs, shape, strides, row, row_exists, column, within, smoothing, PEELED
    )
    grad, m, l, q_sum = load_saved(saved, saved_strides, row, row_exists, x.dtype)
    if outputs[0] is not None:
        # Products of numbers that a whole row shares are grouped, so that they are made once.
        dx = tl.exp(x - m) * (grad * (q_sum / l)) - grad * (weight * p)
        if inputs[1].dtype.element_ty.is_int():
            index, _, index_weight = load_index(inputs, shape, strides, row, row_exists, x.dtype)
            # Find the index's lane once for each row, so that each element compares in 32 bits.
            index_lane = (index - first).to(lane.dtype)
            index_lane = tl.where(first + index_lane == index, index_lane, -1)
            dx = tl.where(lane == index_lane, dx - grad * (1 - smoothing) * index_weight, dx)
            dx = tl.where(index == ignore_index, 0, dx)
        tl.store(outputs[0] + offset(row, column, shape, output_strides[0], PEELED), dx, mask)
    if outputs[1] is not None:
        dtarget = grad * (m - x + tl.log(l)) * weight * (1 - smoothing)
        tl.store(outputs[1] + offset(row, column, shape, output_strides[1], PEELED), dtarget, mask)


@triton.jit
def cross_entropy_backward(
    inputs, saved, outputs, shape, strides, saved_strides, output_strides,
    smoothing: tl.float64, ignore_index, blocks,
    PEEL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Backward has no sum along a row, so each of a row's `blocks` blocks gets its own program.

    `outputs` points to the gradients of the logits and of the target. Either may be None.
    """
    row, row_exists = row_tile(tl.program_id(0) // blocks, shape, ROWS)
    start = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    smoothing, lane = tl.full((), smoothing, FLOAT), tl.arange(0, BLOCK)[None, :]
    head, body, ends = peel(row, shape, strides[0], PEEL)
    write_gradients(
        inputs, saved, outputs, shape, strides, saved_strides, output_strides, row, row_exists,
        head + start, lane, start + lane < body, smoothing, ignore_index, PEEL,
    )  # fmt: skip
    if PEEL:
        if start == 0:  # The few columns before and after the body go with the first block.
            write_gradients(
                inputs, saved, outputs, shape, strides, saved_strides, output_strides, row,
                row_exists, 0, ends, ends < row_length(shape), smoothing, ignore_index, False,
            )  # fmt: skip


@triton.jit
def class_weight_partials(
    inputs, saved, partials_ptr, shape, strides, saved_strides, smoothing: tl.float64, tiles,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """With probabilities as the target, the class weights have a gradient: a sum down the columns.

    Each of P programs along the grid's second axis takes every P-th tile, and stores one row of
    partial sums for sum_partials.
    """
    n, smoothing = row_length(shape), tl.full((), smoothing, FLOAT)
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), FLOAT)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        row, row_exists = row_tile(tile, shape, ROWS)
        grad, m, l, _ = load_saved(saved, saved_strides, row, row_exists, FLOAT)
        x, _, p = load_block(
            inputs, shape, strides, row, row_exists, column, column < n, smoothing, False
        )
        total += tl.where(row_exists, grad * (m - x + tl.log(l)) * p, 0)
    own = partials_ptr + tl.program_id(1) * n + column
    tl.store(own, tl.sum(total, axis=0, keep_dims=True), column < n)
