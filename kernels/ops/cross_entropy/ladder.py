"""The lower rungs of cross_entropy's ladder, for contiguous 2-D logits and class indices.

They take none of the options, and a target out of range makes its row's loss NaN. A forward launch
returns each row's loss and the tensors to save. A backward launch takes those tensors.
"""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def update(m, l, x):
    """Take one more block of logits into the running max m and the sum of exponentials l."""
    new_m = tl.maximum(m, tl.max(x))
    shift = tl.where(new_m == float("-inf"), 0, new_m)  # -inf minus -inf would be NaN.
    return new_m, l * tl.exp(m - shift) + tl.sum(tl.exp(x - shift))


@triton.jit
def reduce(x_ptr, first, last, BLOCK: tl.constexpr):
    """Return m and l of the logits at the offsets [first, last), in one pass."""
    m, l = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(first, last, BLOCK):
        at = start + tl.arange(0, BLOCK)
        m, l = update(m, l, tl.load(x_ptr + at, at < last, other=float("-inf")).to(tl.float32))
    return m, l


@triton.jit
def target_logit(x_ptr, target_ptr, row, n):
    """Return the logit of the row's right class, or NaN if there is no such class."""
    t = tl.load(target_ptr + row)
    return tl.load(x_ptr + row * n + t, (t >= 0) & (t < n), other=float("nan")).to(tl.float32)


@triton.jit
def stored_forward(x_ptr, target_ptr, losses_ptr, log_p_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    m, l = reduce(x_ptr, row * n, row * n + n, BLOCK)
    tl.store(losses_ptr + row, m - target_logit(x_ptr, target_ptr, row, n) + tl.log(l))
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + column, column < n).to(tl.float32)
        tl.store(log_p_ptr + row * n + column, x - m - tl.log(l), column < n)


@triton.jit
def stored_backward(log_p_ptr, target_ptr, grad_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    t, grad = tl.load(target_ptr + row), tl.load(grad_ptr + row)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        p = tl.exp(tl.load(log_p_ptr + row * n + column, column < n).to(tl.float32))
        tl.store(dx_ptr + row * n + column, grad * tl.where(column == t, p - 1, p), column < n)


def launch_stored_forward(x, target):
    rows, n = x.shape
    losses, log_p = x.new_empty(rows, dtype=torch.float32), torch.empty_like(x)
    stored_forward[(rows,)](x, target, losses, log_p, n, BLOCK)
    return losses, (log_p, target)


def launch_stored_backward(grad, log_p, target):
    rows, n = log_p.shape
    dx = torch.empty_like(log_p)
    stored_backward[(rows,)](log_p, target, grad, dx, n, BLOCK)
    return dx


@triton.jit
def rebuilt_forward(x_ptr, target_ptr, losses_ptr, stats_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    m, l = reduce(x_ptr, row * n, row * n + n, BLOCK)
    tl.store(losses_ptr + row, m - target_logit(x_ptr, target_ptr, row, n) + tl.log(l))
    tl.store(stats_ptr + 2 * row, m)
    tl.store(stats_ptr + 2 * row + 1, l)


@triton.jit
def write_gradient(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, row, n, at, mask):
    """Rebuild the probabilities at these offsets of a row, and store their gradients."""
    m, l = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
    t, grad = tl.load(target_ptr + row), tl.load(grad_ptr + row)
    p = tl.exp(tl.load(x_ptr + at, mask, other=float("-inf")).to(tl.float32) - m) * (1 / l)
    tl.store(dx_ptr + at, grad * tl.where(at == row * n + t, p - 1, p), mask)


@triton.jit
def rebuilt_backward(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, n, BLOCK):
        column = start + tl.arange(0, BLOCK)
        at = row * n + column
        write_gradient(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, row, n, at, column < n)


@triton.jit
def blockwise_backward(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    blocks = tl.cdiv(n, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    column = block * BLOCK + tl.arange(0, BLOCK)
    at = row * n + column
    write_gradient(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, row, n, at, column < n)


@triton.jit
def peel(row, n):
    """Return the offsets [first, last) of a row's aligned body, and a masked block of its ends."""
    start, stop = row * n, row * n + n
    first = (start + 7) // 8 * 8
    last = tl.maximum(stop // 8 * 8, first)  # A very short row has no body.
    ends = start + tl.arange(0, 16)
    ends = tl.where(ends < first, ends, ends + last - first)  # Jump over the body.
    return first, last, ends, ends < stop


@triton.jit
def peeled_forward(x_ptr, target_ptr, losses_ptr, stats_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first, last, ends, exists = peel(row, n)
    m, l = reduce(x_ptr, first, last, BLOCK)
    m, l = update(m, l, tl.load(x_ptr + ends, exists, other=float("-inf")).to(tl.float32))
    tl.store(losses_ptr + row, m - target_logit(x_ptr, target_ptr, row, n) + tl.log(l))
    tl.store(stats_ptr + 2 * row, m)
    tl.store(stats_ptr + 2 * row + 1, l)


@triton.jit
def peeled_backward(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    blocks = tl.cdiv(n, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    first, last, ends, exists = peel(row, n)
    at = first + block * BLOCK + tl.arange(0, BLOCK)
    write_gradient(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, row, n, at, at < last)
    if block == 0:
        write_gradient(x_ptr, target_ptr, stats_ptr, grad_ptr, dx_ptr, row, n, ends, exists)


def _forward_with(kernel):
    """Return the launch of a forward kernel that saves m and l."""

    def launch(x, target):
        rows, n = x.shape
        losses = x.new_empty(rows, dtype=torch.float32)
        stats = x.new_empty(rows, 2, dtype=torch.float32)
        kernel[(rows,)](x, target, losses, stats, n, BLOCK)
        return losses, (x, target, stats)

    return launch


def _backward_with(kernel, blockwise):
    """Return the launch of a backward kernel that has a program for each block, or for each row."""

    def launch(grad, x, target, stats):
        (rows, n), dx = x.shape, torch.empty_like(x)
        programs = rows * triton.cdiv(n, BLOCK) if blockwise else rows
        kernel[(programs,)](x, target, stats, grad, dx, n, BLOCK)
        return dx

    return launch


class _Losses(torch.autograd.Function):
    """Joins a forward launch to a backward launch."""

    @staticmethod
    def forward(ctx, x, target, launch_forward, launch_backward):
        if x.dim() != 2 or not (x.is_contiguous() and target.is_contiguous()):
            raise ValueError("a rung takes contiguous 2-D logits and contiguous class indices")
        losses, saved = launch_forward(x, target)
        ctx.save_for_backward(*saved)
        ctx.launch = launch_backward
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return ctx.launch(grad.contiguous(), *ctx.saved_tensors), None, None, None


def _mean_loss(x, target, forward, backward):
    return _Losses.apply(x, target, forward, backward).mean().to(x.dtype)


def stored(x, target):
    """Store the log-probabilities for backward."""
    return _mean_loss(x, target, launch_stored_forward, launch_stored_backward)


def rebuilt(x, target):
    """Save only m and l, and rebuild each probability in backward."""
    backward = _backward_with(rebuilt_backward, blockwise=False)
    return _mean_loss(x, target, _forward_with(rebuilt_forward), backward)


def blockwise(x, target):
    """Give each block of backward its own program."""
    backward = _backward_with(blockwise_backward, blockwise=True)
    return _mean_loss(x, target, _forward_with(rebuilt_forward), backward)


def peeled(x, target):
    """Peel the ends off each row, so that its body gets vectorised loads and stores."""
    backward = _backward_with(peeled_backward, blockwise=True)
    return _mean_loss(x, target, _forward_with(peeled_forward), backward)
