"""What whole Triton kernels share: offsets from strides, safe maths, and a sum of partial sums.

A row kernel sees a tensor as rows and columns, each of which may span several dimensions:

    shape   = (row sizes, column sizes, alignment)
    strides = (row strides, column strides), one such pair for each tensor

Dimensions are listed fastest first, and strides count elements. The alignment is a number that
divides the row length and every row stride. A contiguous M by N matrix has the shape
((M,), (N,), 1) and the strides ((N,), (1,)). This file imports nothing else of the package.
"""

import triton
import triton.language as tl


@triton.jit
def coordinates(index, sizes):
    """Split a flat index into one coordinate for each dimension, fastest first."""
    # Division costs less without a sign.
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    remaining, result = index.to(UNSIGNED), ()
    for dim in tl.static_range(len(sizes) - 1):
        size = tl.cast(sizes[dim], UNSIGNED)
        quotient = remaining // size
        result += ((remaining - quotient * size).to(index.dtype),)
        remaining = quotient
    return result + (remaining.to(index.dtype),)


@triton.jit
def multiple_of(number, ALIGNMENT):
    """Return the number unchanged, in a form from which the compiler sees that it is aligned.

    Triton notices by itself only multiples of 16, though 8 or 4 may do for a 128-bit load.
    """
    return number // ALIGNMENT * ALIGNMENT


@triton.jit
def row_length(shape):
    """Return the number of columns."""
    length = tl.cast(shape[1][0], tl.int64)
    for dim in tl.static_range(1, len(shape[1])):
        length *= shape[1][dim]
    return multiple_of(length, shape[2])


@triton.jit
def row_tile(tile, shape, ROWS: tl.constexpr):
    """Return the coordinates of a tile of neighbouring rows, and a mask of those that exist."""
    sizes = shape[0]
    place = coordinates(tl.cast(tile, tl.int32), (tl.cdiv(sizes[0], ROWS),) + sizes[1:])
    row = (place[0].to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],) + place[1:]
    exists = row[0] < sizes[0]
    if len(sizes) > 1:
        exists &= row[len(sizes) - 1] < sizes[len(sizes) - 1]
    return row, exists


@triton.jit
def row_number(row, shape):
    """Count the rows from 0, to give each a place in scratch memory."""
    number, count = row[0], tl.cast(shape[0][0], tl.int64)
    for dim in tl.static_range(1, len(row)):
        number += row[dim] * count
        count *= shape[0][dim]
    return number


@triton.jit
def row_offset(row, strides, ALIGNMENT=1):
    """Return where each row starts. In 64 bits, since a tensor may have over 2^31 elements."""
    total = row[0] * multiple_of(strides[0][0], ALIGNMENT)
    for dim in tl.static_range(1, len(row)):
        total += row[dim].to(tl.int64) * multiple_of(strides[0][dim], ALIGNMENT)
    return total


@triton.jit
def column_offset(column, shape, strides):
    """Return how far each column lies from the start of its row."""
    if len(shape[1]) > 1:
        column = column.to(tl.uint32)  # Dividing in 64 bits would take several times as long.
    place = coordinates(column, shape[1])
    total = place[0].to(tl.int64) * strides[1][0]
    for dim in tl.static_range(1, len(place)):
        total += place[dim].to(tl.int64) * strides[1][dim]
    return total


@triton.jit
def offset(row, column, shape, strides, PEELED: tl.constexpr = False):
    """Return where each element lies. PEELED promises that the block is in the body of `peel`."""
    total = row_offset(row, strides, shape[2]) + column_offset(column, shape, strides)
    if PEELED:
        total = tl.multiple_of(total, (1, 16))
    return total


@triton.jit
def peel(row, shape, strides, PEEL: tl.constexpr):
    """Cut a contiguous row that starts anywhere into an aligned body and the columns around it.

    Returns the body's first column and its length, then a block of 32 lanes that holds the other
    columns: those under the row's length are real. Without PEEL, the body is the whole row.
    """
    head, body = 0, row_length(shape)
    ends = tl.arange(0, 32)[None, :]
    if PEEL:
        head = tl.sum(-row_offset(row, strides) & 15)
        body = (body - head) // 16 * 16
    return head, body, tl.where(ends < head, ends, ends + body)


@triton.jit
def own_chunk(chunk, length):
    """Return the columns [first, last) that this program takes, of a row that is split."""
    first = tl.program_id(1).to(tl.int64) * chunk
    return first, tl.minimum(first + chunk, length)


@triton.jit
def quick_exp(x):
    """exp(x) in two instructions instead of five: a GPU flushes a subnormal result to zero."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def divide(a, b):
    """a / b, correctly rounded. In float32, a GPU's plain `/` may be two ulp out."""
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, tl.cast(b, tl.float32))


@triton.jit
def root(x):
    """The square root, correctly rounded."""
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def sum_partials(partials_ptr, total_ptr, count, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Add up `count` contiguous rows of n partial sums, in the same order on every run."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), partials_ptr.dtype.element_ty)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
        mask = (row < count) & (column < n)[None, :]
        total += tl.load(partials_ptr + row * n + column[None, :], mask, other=0)
    tl.store(total_ptr + column, tl.sum(total, axis=0), column < n)
