"""The Huber loss in Triton. The traversal does the summing; a missing weight reads as 1."""

import triton
import triton.language as tl


@triton.jit
def huber(x, target, weight, delta):
    error = tl.abs(x - target)
    return weight * tl.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


@triton.jit
def huber_backward(grad, x, target, weight, delta, count):
    # Divide here, in float32: 1 / count is 0 in float16 for a large enough tensor.
    grad = grad / count
    error = x - target
    slope = tl.where(error < -delta, -delta, tl.where(error > delta, delta, error))
    grad_x = grad * weight * slope
    return grad_x, -grad_x, grad * huber(x, target, 1, delta)
