"""The lower rungs of layer_norm in Triton, for contiguous rows with a weight and a bias.

The kernels come first, each with its launch. The rungs at the end take F.layer_norm's arguments.
"""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, n, eps, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < n
    x = tl.load(x_ptr + row * n + column, mask, other=0).to(tl.float32)

    mean = tl.sum(x) / n
    deviation = tl.where(mask, x - mean, 0)
    rstd = 1 / tl.sqrt(tl.sum(deviation * deviation) / n + eps)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)

    weight = tl.load(weight_ptr + column, mask).to(tl.float32)
    bias = tl.load(bias_ptr + column, mask).to(tl.float32)
    tl.store(y_ptr + row * n + column, deviation * rstd * weight + bias, mask)


def one_block(n):
    """A block that holds a whole row, at about 16 values a thread."""
    block = triton.next_power_of_2(n)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def launch_forward(out, x, weight, bias, eps):
    rows, n = x.shape
    forward_kernel[(rows,)](x, weight, bias, *out, n, eps, **one_block(n))


@triton.jit
def terms_kernel(
    x_ptr, weight_ptr, mean_ptr, rstd_ptr, dy_ptr, dx_ptr, terms_ptr, n, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < n
    weight = tl.load(weight_ptr + column, mask, other=0).to(tl.float32)
    x = tl.load(x_ptr + row * n + column, mask, other=0).to(tl.float32)
    dy = tl.load(dy_ptr + row * n + column, mask, other=0).to(tl.float32)
    mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)

    x_hat, h = (x - mean) * rstd, dy * weight
    dx = rstd * (h - tl.sum(h) / n - x_hat * (tl.sum(h * x_hat) / n))
    tl.store(dx_ptr + row * n + column, dx, mask)
    tl.store(terms_ptr + row * n + column, dy * x_hat, mask)


@triton.jit
def column_sums_kernel(terms_ptr, sums_ptr, rows, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
        mask = (row < rows) & (column < n)
        sums += tl.load(terms_ptr + row * n + column, mask, other=0).to(tl.float32)
    tl.store(sums_ptr + column, tl.sum(sums, axis=0), column < n)


def sum_columns(terms, sums):
    rows, n = terms.shape
    height = min(triton.next_power_of_2(rows), 256)
    block = 8192 // height
    column_sums_kernel[(triton.cdiv(n, block),)](terms, sums, rows, n, height, block, num_warps=8)


def launch_terms(out, x, weight, mean, rstd, dy):
    (dx, dweight, dbias), (rows, n) = out, x.shape
    terms = mean.new_empty(rows, n)
    terms_kernel[(rows,)](x, weight, mean, rstd, dy, dx, terms, n, **one_block(n))
    sum_columns(terms, dweight)
    sum_columns(dy, dbias)


@triton.jit
def atomics_kernel(
    x_ptr, weight_ptr, mean_ptr, rstd_ptr, dy_ptr, dx_ptr, dweight_ptr, dbias_ptr, n,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < n
    weight = tl.load(weight_ptr + column, mask, other=0).to(tl.float32)
    x = tl.load(x_ptr + row * n + column, mask, other=0).to(tl.float32)
    dy = tl.load(dy_ptr + row * n + column, mask, other=0).to(tl.float32)
    mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)

    x_hat, h = (x - mean) * rstd, dy * weight
    dx = rstd * (h - tl.sum(h) / n - x_hat * (tl.sum(h * x_hat) / n))
    tl.store(dx_ptr + row * n + column, dx, mask)
    # region atomic_adds
    tl.atomic_add(dweight_ptr + column, dy * x_hat, mask, sem="relaxed")
    tl.atomic_add(dbias_ptr + column, dy, mask, sem="relaxed")
    # endregion


def launch_atomics(out, x, weight, mean, rstd, dy):
    (dx, dweight, dbias), (rows, n) = out, x.shape
    sums = mean.new_zeros(2, n)  # In float32, whatever the weight's dtype.
    atomics_kernel[(rows,)](x, weight, mean, rstd, dy, dx, *sums, n, **one_block(n))
    dweight.copy_(sums[0])
    dbias.copy_(sums[1])


@triton.jit
def resident_kernel(
    x_ptr, weight_ptr, mean_ptr, rstd_ptr, dy_ptr, dx_ptr, dweight_ptr, dbias_ptr, rows, n,
    STAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    mask = column < n
    weight = tl.load(weight_ptr + column, mask, other=0).to(tl.float32)
    dweight, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)

    for row in tl.range(program, rows, tl.num_programs(0), num_stages=STAGES):
        x = tl.load(x_ptr + row * n + column, mask, other=0).to(tl.float32)
        dy = tl.load(dy_ptr + row * n + column, mask, other=0).to(tl.float32)
        mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)

        x_hat, h = (x - mean) * rstd, dy * weight
        dx = rstd * (h - tl.sum(h) / n - x_hat * (tl.sum(h * x_hat) / n))
        tl.store(dx_ptr + row * n + column, dx, mask)
        dweight += dy * x_hat
        dbias += dy

    tl.store(dweight_ptr + program * n + column, dweight, mask)
    tl.store(dbias_ptr + program * n + column, dbias, mask)


def processors(x):
    """Count the GPU's streaming multiprocessors. The interpreter is given two."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2


def launch_resident(out, x, weight, mean, rstd, dy, stages=1):
    (dx, dweight, dbias), (rows, n) = out, x.shape
    programs = min(rows, 2 * processors(x))
    partials = mean.new_empty(2, programs, n)
    resident_kernel[(programs,)](
        x, weight, mean, rstd, dy, dx, *partials, rows, n, stages, **one_block(n)
    )
    sum_columns(partials[0], dweight)
    sum_columns(partials[1], dbias)


# Rows that do not fit in a block. The grid is rows by splits, and a program loops over one chunk.


@triton.jit
def chunk_moments_kernel(x_ptr, partials_ptr, n, chunk, BLOCK: tl.constexpr):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * chunk
    count, mean, m2 = 0.0, 0.0, 0.0
    for start in range(first, tl.minimum(first + chunk, n), BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n, other=0).to(tl.float32)
        block_count = tl.minimum(n - start, BLOCK).to(tl.float32)
        block_mean = tl.sum(x) / block_count
        deviation = tl.where(column < n, x - block_mean, 0)

        # Chan's rule, with the block as b and the blocks before it as a.
        gap, share = block_mean - mean, block_count / (count + block_count)
        m2 += tl.sum(deviation * deviation) + gap * gap * count * share
        mean += gap * share
        count += block_count

    partial = partials_ptr + 3 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(partial, count)
    tl.store(partial + 1, mean)
    tl.store(partial + 2, m2)


@triton.jit
def chunk_forward_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, partials_ptr, n, eps, chunk,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * chunk
    split = tl.arange(0, SPLITS)
    partial = partials_ptr + 3 * (row * tl.num_programs(1) + split)
    exists = split < tl.num_programs(1)
    counts, means = tl.load(partial, exists, other=0), tl.load(partial + 1, exists, other=0)
    mean = tl.sum(counts * means) / n
    m2 = tl.sum(tl.load(partial + 2, exists, other=0) + counts * (means - mean) * (means - mean))
    rstd = 1 / tl.sqrt(m2 / n + eps)
    tl.store(mean_ptr + row, mean, first == 0)
    tl.store(rstd_ptr + row, rstd, first == 0)

    for start in range(first, tl.minimum(first + chunk, n), BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
        weight = tl.load(weight_ptr + column, column < n).to(tl.float32)
        bias = tl.load(bias_ptr + column, column < n).to(tl.float32)
        tl.store(y_ptr + row * n + column, (x - mean) * rstd * weight + bias, column < n)


@triton.jit
def chunk_sums_kernel(
    x_ptr, weight_ptr, mean_ptr, rstd_ptr, dy_ptr, partials_ptr, n, chunk, BLOCK: tl.constexpr
):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * chunk
    mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)
    sum_h, sum_h_x_hat = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(first, tl.minimum(first + chunk, n), BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n, other=0).to(tl.float32)
        dy = tl.load(dy_ptr + row * n + column, column < n, other=0).to(tl.float32)
        h = dy * tl.load(weight_ptr + column, column < n, other=0).to(tl.float32)
        sum_h += h
        sum_h_x_hat += h * (x - mean) * rstd

    partial = partials_ptr + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(partial, tl.sum(sum_h))
    tl.store(partial + 1, tl.sum(sum_h_x_hat))


@triton.jit
def chunk_terms_kernel(
    x_ptr, weight_ptr, mean_ptr, rstd_ptr, dy_ptr, dx_ptr, terms_ptr, partials_ptr, n, chunk,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * chunk
    mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)
    split = tl.arange(0, SPLITS)
    partial = partials_ptr + 2 * (row * tl.num_programs(1) + split)
    exists = split < tl.num_programs(1)
    mean_h = tl.sum(tl.load(partial, exists, other=0)) / n
    mean_h_x_hat = tl.sum(tl.load(partial + 1, exists, other=0)) / n

    for start in range(first, tl.minimum(first + chunk, n), BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
        dy = tl.load(dy_ptr + row * n + column, column < n).to(tl.float32)
        h = dy * tl.load(weight_ptr + column, column < n).to(tl.float32)
        x_hat = (x - mean) * rstd
        tl.store(dx_ptr + row * n + column, rstd * (h - mean_h - x_hat * mean_h_x_hat), column < n)
        tl.store(terms_ptr + row * n + column, dy * x_hat, column < n)


def chunks(x, programs, block):
    """Return a grid of about `programs` programs, at least one a row, and the columns of each."""
    rows, n = x.shape
    chunk = triton.cdiv(triton.cdiv(n, block), triton.cdiv(programs, rows)) * block
    return (rows, triton.cdiv(n, chunk)), chunk


def launch_chunk_forward(out, x, weight, bias, eps, programs, block=4096):
    (grid, chunk), n = chunks(x, programs, block), x.shape[1]
    partials, lanes = x.new_empty(*grid, 3, dtype=torch.float32), triton.next_power_of_2(grid[1])
    chunk_moments_kernel[grid](x, partials, n, chunk, block, num_warps=8)
    chunk_forward_kernel[grid](
        x, weight, bias, *out, partials, n, eps, chunk, lanes, block, num_warps=8
    )


def launch_chunk_terms(out, x, weight, mean, rstd, dy, programs, block=4096):
    (dx, dweight, dbias), (rows, n) = out, x.shape
    inputs, (grid, chunk) = (x, weight, mean, rstd, dy), chunks(x, programs, block)
    partials, lanes = mean.new_empty(*grid, 2), triton.next_power_of_2(grid[1])
    terms = mean.new_empty(rows, n)
    chunk_sums_kernel[grid](*inputs, partials, n, chunk, block, num_warps=8)
    chunk_terms_kernel[grid](*inputs, dx, terms, partials, n, chunk, lanes, block, num_warps=8)
    sum_columns(terms, dweight)
    sum_columns(dy, dbias)


class LayerNorm(torch.autograd.Function):
    """Joins one of the forward launches to one of the backward launches."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps, forward, backward):
        y = torch.empty_like(x)
        mean, rstd = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        forward((y, mean, rstd), x, weight, bias, eps)
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.launch = backward
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        out = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
        ctx.launch(out, x, weight, mean, rstd, dy.contiguous())
        return *out, None, None, None


def on_rows(x, weight, bias, eps, forward, backward):
    rows = x.reshape(-1, weight.numel()).contiguous()
    weight, bias = weight.flatten().contiguous(), bias.flatten().contiguous()
    return LayerNorm.apply(rows, weight, bias, eps, forward, backward).view(x.shape)


def in_registers(x, shape, weight, bias, eps=1e-5):
    """One program a row. The next four rungs share this forward."""
    return stored_terms(x, shape, weight, bias, eps)


def stored_terms(x, shape, weight, bias, eps=1e-5):
    """Backward stores every row's terms of dweight, and sums them afterwards."""
    return on_rows(x, weight, bias, eps, launch_forward, launch_terms)


def atomics(x, shape, weight, bias, eps=1e-5):
    """Every program adds its row's terms to the same n sums, in no fixed order."""
    return on_rows(x, weight, bias, eps, launch_forward, launch_atomics)


def resident(x, shape, weight, bias, eps=1e-5):
    """A few programs share out the rows, and keep their sums in registers."""
    return on_rows(x, weight, bias, eps, launch_forward, launch_resident)


def pipelined(x, shape, weight, bias, eps=1e-5):
    """Those programs load two rows ahead."""
    return on_rows(x, weight, bias, eps, launch_forward, partial(launch_resident, stages=3))


def in_chunks(x, weight, bias, eps, **options):
    launches = partial(launch_chunk_forward, **options), partial(launch_chunk_terms, **options)
    return on_rows(x, weight, bias, eps, *launches)


def looped(x, shape, weight, bias, eps=1e-5, block=4096):
    """One program loops over each long row, and backward stores the terms."""
    return in_chunks(x, weight, bias, eps, programs=1, block=block)


def split_rows(x, shape, weight, bias, eps=1e-5, block=4096):
    """The same kernels, with the rows split across enough programs to fill the GPU."""
    return in_chunks(x, weight, bias, eps, programs=4 * processors(x), block=block)
