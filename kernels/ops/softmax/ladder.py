"""The steps from the plainest softmax to kernel.py, for the rows of a contiguous matrix.

m is a row's maximum, and l is the sum of exp(x - m). Arithmetic is in float32.
"""

import torch
import triton
import triton.language as tl


def rows_and_columns(x, dim):
    """Return the shape of x, after checking that `row * n + column` finds its elements."""
    if x.dim() != 2 or dim not in (1, -1) or not x.is_contiguous():
        raise ValueError("this kernel takes only the rows of a contiguous matrix")
    return x.shape


@triton.jit
def three_passes_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)  # row * n may pass 2^31.

    m = tl.full((), float("-inf"), tl.float32)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n, other=float("-inf")).to(tl.float32)
        m = tl.maximum(m, tl.max(x))

    l = tl.zeros((), tl.float32)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n, other=float("-inf")).to(tl.float32)
        l += tl.sum(tl.exp(x - m))

    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
        tl.store(y_ptr + row * n + column, tl.exp(x - m) / l, column < n)


def three_passes(x, dim):
    rows, n = rows_and_columns(x, dim)
    y = torch.empty_like(x)
    three_passes_kernel[(rows,)](x, y, n, BLOCK=2048)
    return y


@triton.jit
def shift_for(m):
    """Return what to subtract before exp. While all is -inf, subtracting m would give NaN."""
    return tl.where(m == float("-inf"), 0.0, m)


@triton.jit
def online_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)

    m, l = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n, other=float("-inf")).to(tl.float32)
        new_m = tl.maximum(m, tl.max(x))
        shift = shift_for(new_m)
        l = l * tl.exp(m - shift) + tl.sum(tl.exp(x - shift))
        m = new_m

    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
        tl.store(y_ptr + row * n + column, tl.exp(x - m) / l, column < n)


def online(x, dim):
    rows, n = rows_and_columns(x, dim)
    y = torch.empty_like(x)
    online_kernel[(rows,)](x, y, n, BLOCK=2048)
    return y


@triton.jit
def in_registers_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + column, column < n, other=float("-inf")).to(tl.float32)
    exponentials = tl.exp(x - tl.max(x))
    tl.store(y_ptr + row * n + column, exponentials / tl.sum(exponentials), column < n)


def in_registers(x, dim):
    rows, n = rows_and_columns(x, dim)
    y = torch.empty_like(x)
    in_registers_kernel[(rows,)](x, y, n, BLOCK=triton.next_power_of_2(n))
    return y


@triton.jit
def many_rows_kernel(x_ptr, y_ptr, rows, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < n)
    x = tl.load(x_ptr + row * n + column, mask, other=float("-inf")).to(tl.float32)
    exponentials = tl.exp(x - tl.max(x, axis=1, keep_dims=True))
    l = tl.sum(exponentials, axis=1, keep_dims=True)
    tl.store(y_ptr + row * n + column, exponentials / l, mask)


def many_rows(x, dim):
    rows, n = rows_and_columns(x, dim)
    y = torch.empty_like(x)
    block = triton.next_power_of_2(n)
    height = max(2048 // block, 1)
    many_rows_kernel[(triton.cdiv(rows, height),)](x, y, rows, n, ROWS=height, BLOCK=block)
    return y


@triton.jit
def partials_kernel(x_ptr, m_ptr, l_ptr, n, BLOCK: tl.constexpr):
    row, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    column = chunk * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + column, column < n, other=float("-inf")).to(tl.float32)
    m = tl.max(x)
    tl.store(m_ptr + row * chunks + chunk, m)
    tl.store(l_ptr + row * chunks + chunk, tl.sum(tl.exp(x - shift_for(m))))


@triton.jit
def combine_kernel(x_ptr, y_ptr, m_ptr, l_ptr, n, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    row, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    k = tl.arange(0, CHUNKS)
    chunk_m = tl.load(m_ptr + row * chunks + k, k < chunks, other=float("-inf"))
    chunk_l = tl.load(l_ptr + row * chunks + k, k < chunks, other=0.0)
    m = tl.max(chunk_m)
    l = tl.sum(chunk_l * tl.exp(chunk_m - m))

    column = chunk * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
    tl.store(y_ptr + row * n + column, tl.exp(x - m) / l, column < n)


def split_rows(x, dim):
    rows, n = rows_and_columns(x, dim)
    y = torch.empty_like(x)
    chunks = triton.cdiv(n, 2048)
    m, l = x.new_empty(2, rows, chunks, dtype=torch.float32)
    partials_kernel[(rows, chunks)](x, m, l, n, BLOCK=2048)
    combine_kernel[(rows, chunks)](x, y, m, l, n, triton.next_power_of_2(chunks), BLOCK=2048)
    return y


@triton.jit
def backward_kernel(y_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    y = tl.load(y_ptr + row * n + column, column < n, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + row * n + column, column < n, other=0.0).to(tl.float32)
    tl.store(dx_ptr + row * n + column, y * (dy - tl.sum(dy * y)), column < n)
