"""The ELU family in Triton: positive * x above zero, and negative * expm1(rate * x) below."""

import triton
import triton.language as tl

from ...elementwise.triton.maths import expm1


@triton.jit
def elu(x, positive, negative, rate):
    return tl.where(x > 0, positive * x, negative * expm1(rate * x))


@triton.jit
def elu_backward(grad, x, positive, negative, rate):
    return grad * tl.where(x <= 0, rate * negative * tl.exp(rate * x), positive)


@triton.jit
def elu_backward_from_result(grad, y, positive, negative, rate):
    # y + negative is negative * exp(rate * x), so the input is not needed.
    return grad * tl.where(y <= 0, rate * (y + negative), positive)
