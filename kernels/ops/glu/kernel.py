"""glu in Triton. `a` and `b` are the two halves of one tensor."""

import triton

from ...elementwise.triton.maths import sigmoid_and_slope


@triton.jit
def glu(a, b):
    gate, _ = sigmoid_and_slope(b)
    return a * gate


@triton.jit
def glu_backward(grad, a, b):
    gate, slope = sigmoid_and_slope(b)
    return grad * gate, grad * (a * slope)
