"""softmax and log_softmax in Triton. m is a row's maximum, and l is the sum of exp(x - m).

A program takes a tile of ROWS rows by BLOCK columns, and computes in FLOAT. helpers.py describes
`shape` and the strides.
"""

import triton
import triton.language as tl

from ...backends.triton.helpers import (
    offset,
    own_chunk,
    peel,
    quick_exp,
    row_length,
    row_number,
    row_tile,
)


@triton.jit
def softmax_fits(
    x_ptr, y_ptr, shape, x_strides, y_strides,
    LOG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Rows that fit in a block stay in registers from the load to the store."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = row_exists & (column < row_length(shape))

    # Lanes past the end of the row read -inf, which changes neither a maximum nor a sum of exp.
    x = tl.load(x_ptr + offset(row, column, shape, x_strides), mask, other=float("-inf"))
    x = x.to(FLOAT)

    m = tl.max(x, axis=1, keep_dims=True)
    exponentials = tl.exp(x - m)
    l = tl.sum(exponentials, axis=1, keep_dims=True)

    if LOG:
        y = x - m - tl.log(l)
    else:
        y = exponentials * (1 / l)
    tl.store(y_ptr + offset(row, column, shape, y_strides), y, mask)


@triton.jit
def shift_for(m):
    """Return what to subtract before exp. While all is -inf, subtracting m would give NaN."""
    return tl.where(m == float("-inf"), 0, m)


@triton.jit
def update(m, l, x):
    """The online softmax: take one more block into the running maximum and sum."""
    new_m = tl.maximum(m, tl.max(x, axis=1, keep_dims=True))
    shift = shift_for(new_m)
    # quick_exp drops terms under 1e-38, which a sum of at least 1 cannot notice.
    return new_m, l * tl.exp(m - shift) + tl.sum(quick_exp(x - shift), axis=1, keep_dims=True)


@triton.jit
def reduce_chunk(
    x_ptr, shape, x_strides, chunk, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """The first pass: return m and l of this program's chunk, which may be the whole row."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    head, body, ends = peel(row, shape, x_strides, PEEL)
    first, last = own_chunk(chunk, body)
    m, l = tl.full((ROWS, 1), float("-inf"), FLOAT), tl.zeros((ROWS, 1), FLOAT)
    for start in tl.range(first, last, BLOCK, num_stages=STAGES):
        index = start + tl.arange(0, BLOCK)[None, :]
        at, mask = offset(row, head + index, shape, x_strides, PEEL), row_exists & (index < body)
        m, l = update(m, l, tl.load(x_ptr + at, mask, other=float("-inf")).to(FLOAT))
    if PEEL:  # The few columns before and after the body go with the first chunk.
        at, mask = offset(row, ends, shape, x_strides), (ends < row_length(shape)) & (first == 0)
        m, l = update(m, l, tl.load(x_ptr + at, mask, other=float("-inf")).to(FLOAT))
    return m, l


@triton.jit
def softmax_partials(
    x_ptr, partials_ptr, shape, x_strides, chunk, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """For rows that are split across programs: store each chunk's m and l."""
    m, l = reduce_chunk(x_ptr, shape, x_strides, chunk, PEEL, ROWS, BLOCK, STAGES, FLOAT)
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    partial = partials_ptr + 2 * (row_number(row, shape) * tl.num_programs(1) + tl.program_id(1))
    tl.store(partial, m, row_exists)
    tl.store(partial + 1, l, row_exists)


@triton.jit
def write_block(x_ptr, y_ptr, mask, m, l, LOG: tl.constexpr):
    x = tl.load(x_ptr, mask).to(m.dtype)
    tl.store(y_ptr, x - m - tl.log(l) if LOG else tl.exp(x - m) * (1 / l), mask)


@triton.jit
def softmax_loop(
    x_ptr, y_ptr, partials_ptr, shape, x_strides, y_strides, chunk,
    LOG: tl.constexpr, SPLITS: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Longer rows are read twice. If they are split, softmax_partials has made the first pass."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    if partials_ptr is None:
        m, l = reduce_chunk(x_ptr, shape, x_strides, chunk, PEEL, ROWS, BLOCK, STAGES, FLOAT)
    else:  # Every program of a row combines the chunks for itself, and all get the same bits.
        split = tl.arange(0, SPLITS)[None, :]
        partial = partials_ptr + 2 * (row_number(row, shape) * tl.num_programs(1) + split)
        exists = row_exists & (split < tl.num_programs(1))
        chunk_m = tl.load(partial, exists, other=float("-inf"))
        chunk_l = tl.load(partial + 1, exists, other=0)
        m = tl.max(chunk_m, axis=1, keep_dims=True)
        l = tl.sum(chunk_l * tl.exp(chunk_m - shift_for(m)), axis=1, keep_dims=True)

    head, body, ends = peel(row, shape, x_strides, PEEL)
    first, last = own_chunk(chunk, body)
    blocks = tl.cdiv(last - first, BLOCK)
    # Backwards, because the end of the row is the part that the cache still holds.
    for step in tl.range(0, blocks, num_stages=STAGES):
        index = first + (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        x_block = x_ptr + offset(row, head + index, shape, x_strides, PEEL)
        y_block = y_ptr + offset(row, head + index, shape, y_strides, PEEL)
        write_block(x_block, y_block, row_exists & (index < body), m, l, LOG)
    if PEEL:
        at, mask = offset(row, ends, shape, x_strides), (ends < row_length(shape)) & (first == 0)
        write_block(x_ptr + at, y_ptr + at, mask, m, l, LOG)


@triton.jit
def softmax_backward_fits(
    y_ptr, dy_ptr, dx_ptr, shape, y_strides, dy_strides, dx_strides,
    LOG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Backward has the shape of forward: one sum over the row, then a value for each element."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = row_exists & (column < row_length(shape))
    y = tl.load(y_ptr + offset(row, column, shape, y_strides), mask, other=0).to(FLOAT)
    dy = tl.load(dy_ptr + offset(row, column, shape, dy_strides), mask, other=0).to(FLOAT)
    if LOG:
        dx = dy - tl.exp(y) * tl.sum(dy, axis=1, keep_dims=True)
    else:
        dx = y * (dy - tl.sum(dy * y, axis=1, keep_dims=True))
    tl.store(dx_ptr + offset(row, column, shape, dx_strides), dx, mask)


@triton.jit
def sum_block(y_ptr, dy_ptr, mask, LOG: tl.constexpr, FLOAT: tl.constexpr):
    terms = tl.load(dy_ptr, mask, other=0).to(FLOAT)
    if not LOG:
        terms *= tl.load(y_ptr, mask, other=0).to(FLOAT)
    return tl.sum(terms, axis=1, keep_dims=True)


@triton.jit
def sum_chunk(
    y_ptr, dy_ptr, shape, y_strides, dy_strides, chunk, LOG: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Backward's first pass: return the sum of dy * y, or of dy, over this program's chunk."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    head, body, ends = peel(row, shape, y_strides, PEEL)
    first, last = own_chunk(chunk, body)
    total = tl.zeros((ROWS, 1), FLOAT)
    for start in tl.range(first, last, BLOCK, num_stages=STAGES):
        index = start + tl.arange(0, BLOCK)[None, :]
        y_block = y_ptr + offset(row, head + index, shape, y_strides, PEEL)
        dy_block = dy_ptr + offset(row, head + index, shape, dy_strides, PEEL)
        total += sum_block(y_block, dy_block, row_exists & (index < body), LOG, FLOAT)
    if PEEL:
        at, mask = offset(row, ends, shape, y_strides), (ends < row_length(shape)) & (first == 0)
        total += sum_block(y_ptr + at, dy_ptr + at, mask, LOG, FLOAT)
    return total


@triton.jit
def softmax_backward_partials(
    y_ptr, dy_ptr, partials_ptr, shape, y_strides, dy_strides, chunk,
    LOG: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """For rows that are split across programs: store each chunk's sum."""
    total = sum_chunk(
        y_ptr, dy_ptr, shape, y_strides, dy_strides, chunk, LOG, PEEL, ROWS, BLOCK, STAGES, FLOAT
    )
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    partial = partials_ptr + row_number(row, shape) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial, total, row_exists)


@triton.jit
def write_gradient_block(y_ptr, dy_ptr, dx_ptr, mask, total, LOG: tl.constexpr):
    y, dy = tl.load(y_ptr, mask).to(total.dtype), tl.load(dy_ptr, mask).to(total.dtype)
    tl.store(dx_ptr, dy - tl.exp(y) * total if LOG else y * (dy - total), mask)


@triton.jit
def softmax_backward_loop(
    y_ptr, dy_ptr, dx_ptr, partials_ptr, shape, y_strides, dy_strides, dx_strides, chunk,
    LOG: tl.constexpr, SPLITS: tl.constexpr, PEEL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """Backward for longer rows, in the same two passes as softmax_loop."""
    row, row_exists = row_tile(tl.program_id(0), shape, ROWS)
    if partials_ptr is None:
        total = sum_chunk(
            y_ptr,
            dy_ptr,
            shape,
            y_strides,
            dy_strides,
            chunk,
            LOG,
            PEEL,
            ROWS,
            BLOCK,
            STAGES,
            FLOAT,
        )
    else:
        split = tl.arange(0, SPLITS)[None, :]
        partial = partials_ptr + row_number(row, shape) * tl.num_programs(1) + split
        exists = row_exists & (split < tl.num_programs(1))
        total = tl.sum(tl.load(partial, exists, other=0), axis=1, keep_dims=True)

    head, body, ends = peel(row, shape, y_strides, PEEL)
    first, last = own_chunk(chunk, body)
    blocks = tl.cdiv(last - first, BLOCK)
    for step in tl.range(0, blocks, num_stages=STAGES):
        index = first + (blocks - 1 - step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        y_block = y_ptr + offset(row, head + index, shape, y_strides, PEEL)
        dy_block = dy_ptr + offset(row, head + index, shape, dy_strides, PEEL)
        dx_block = dx_ptr + offset(row, head + index, shape, dx_strides, PEEL)
        write_gradient_block(y_block, dy_block, dx_block, row_exists & (index < body), total, LOG)
    if PEEL:
        at, mask = offset(row, ends, shape, y_strides), (ends < row_length(shape)) & (first == 0)
        write_gradient_block(y_ptr + at, dy_ptr + at, dx_ptr + at, mask, total, LOG)
