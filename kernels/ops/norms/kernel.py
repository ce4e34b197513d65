"""rms_norm and layer_norm in Triton. A missing weight reads as 1, and a missing bias as 0."""

import triton
import triton.language as tl

from ...backends.triton.device.maths import divide, root
from ...backends.triton.device.rows import add, row_sum

__all__ = ["add"]


@triton.jit
def inverse_deviation(squares, block):
    variance = divide(squares, block.length) + block.scalars[0]
    return divide(tl.full(variance.shape, 1, variance.dtype), root(variance))


@triton.jit
def rms_norm_summarize(inputs, block):
    return (row_sum(inputs[0] * inputs[0], block),)


@triton.jit
def rms_norm_conclude(inputs, block, stats):
    return (inverse_deviation(stats[0], block),)


@triton.jit
def rms_norm_finish(inputs, block, stats):
    x, weight, _ = inputs
    return (x * stats[0] * weight,)


@triton.jit
def rms_norm_backward_summarize(inputs, block):
    x, weight, grad, rstd = inputs
    return (row_sum(grad * weight * (x * rstd), block),)


@triton.jit
def rms_norm_backward_finish(inputs, block, stats):
    x, weight, grad, rstd = inputs
    unit = x * rstd
    return rstd * (grad * weight - unit * (stats[0] / block.length)), grad * unit, grad


@triton.jit
def layer_norm_summarize(inputs, block):
    """Return (count, mean, rest, squares). The true mean is mean + rest, finer than one float."""
    x = inputs[0]
    count = tl.full((block.live.shape[0], 1), block.count, x.dtype)
    mean = row_sum(x, block) / tl.maximum(count, 1)
    centred = x - mean  # Subtract before squaring: a large mean would swamp the variance.
    rest = divide(row_sum(centred, block), tl.maximum(count, 1))
    squares = row_sum(centred * centred, block) - count * rest * rest
    return count, mean, rest, tl.where(squares < 0, 0, squares)


@triton.jit
def layer_norm_merge(a, b):
    """Join two stretches: the gap between their means adds to the squared deviations."""
    count = a[0] + b[0]
    gap = (b[1] - a[1]) + (b[2] - a[2])
    rest = a[2] + gap * (b[0] / count)
    mean = a[1] + rest
    return count, mean, rest - (mean - a[1]), a[3] + b[3] + gap * (a[0] * b[0] / count) * gap


@triton.jit
def layer_norm_conclude(inputs, block, stats):
    _, mean, rest, squares = stats
    return inverse_deviation(squares, block), mean, rest


@triton.jit
def layer_norm_finish(inputs, block, stats):
    x, weight, bias = inputs
    rstd, mean, rest = stats
    return ((x - mean - rest) * rstd * weight + bias,)


@triton.jit
def layer_norm_backward_summarize(inputs, block):
    x, weight, grad, rstd, mean, rest = inputs
    unit, h = (x - mean - rest) * rstd, grad * weight + 0.0
    return row_sum(h, block), row_sum(h * unit, block)


@triton.jit
def layer_norm_backward_finish(inputs, block, stats):
    x, weight, grad, rstd, mean, rest = inputs
    unit = (x - mean - rest) * rstd
    shift, scale = stats[0] / block.length, stats[1] / block.length
    # Adding 0 rounds h as the sum did. Fused into the subtraction, it would not cancel `shift`.
    h = grad * weight + 0.0
    return rstd * (h - shift - unit * scale), grad * unit, grad
