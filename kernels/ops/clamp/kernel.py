"""clamp in Triton."""

import triton
import triton.language as tl


@triton.jit
def clamp_min_tensor(x, low, shares_ties):
    # Unless asked to keep NaN, a GPU's maximum returns the other operand.
    return tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp_max_tensor(x, high, shares_ties):
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp_tensor(x, low, high, shares_ties):
    # The upper bound comes last, so it wins when the bounds cross.
    return clamp_max_tensor(clamp_min_tensor(x, low, 0), high, 0)


@triton.jit
def clamp_scalar(x, low, high, first, last):
    return clamp_tensor(x, low, high, 0)


@triton.jit
def passes(x, low, high, first, last):
    """The gradient gets through from `first` to `last`: the bounds, or the floats just inside."""
    return (x >= first) & (x <= last)


@triton.jit
def clamp_scalar_backward(grad, x, low, high, first, last):
    return tl.where(passes(x, low, high, first, last), grad, 0)


@triton.jit
def clamp_min_tensor_backward(grad, x, low, shares_ties):
    shares = shares_ties != 0
    to_x = tl.where(shares, ~(x < low), x >= low)
    to_low = tl.where(shares, ~(x > low), x < low)
    grad = tl.where(shares & (x == low), 0.5 * grad, grad)
    return tl.where(to_x, grad, 0), tl.where(to_low, grad, 0)


@triton.jit
def clamp_max_tensor_backward(grad, x, high, shares_ties):
    return clamp_min_tensor_backward(grad, -x, -high, shares_ties)


@triton.jit
def clamp_tensor_backward(grad, x, low, high, shares_ties):
    # A branch, which all lanes take alike, because `tl.where` would work out both conventions.
    if shares_ties != 0:
        tie = (low < high) & ((x == low) | (x == high))
        to_x = ~((x < low) | (x > high))
        to_low = (x < low) & (low <= high) | tie & (x == low)
        to_high = (x > high) & (low == low) | (low > high) | tie & (x == high)
        half = tl.where(tie, 0.5 * grad, grad)
        results = tl.where(to_x, half, 0), tl.where(to_low, half, 0), tl.where(to_high, half, 0)
    else:
        to_x = (x >= low) & (x <= high)
        to_low = (x < low) & (low < high)
        to_high = (x > high) | (low > high)
        results = tl.where(to_x, grad, 0), tl.where(to_low, grad, 0), tl.where(to_high, grad, 0)
    return results
