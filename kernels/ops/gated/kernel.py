"""gelu, silu and swiglu in Triton. Each is x times a gate between 0 and 1."""

import triton
import triton.language as tl

from ...elementwise.triton.maths import normal, sigmoid_and_slope


@triton.jit
def gelu(x):
    cdf, _ = normal(x)
    return x * cdf


@triton.jit
def gelu_backward(grad, x):
    cdf, density = normal(x)
    return grad * (cdf + x * density)


@triton.jit
def tanh_gate(x):
    """(1 + tanh(u)) / 2 and its slope in x. It equals sigmoid(2 u), which cannot cancel."""
    square = tl.minimum(x * x, 1e4)  # The gate is flat out there, and inf * 0 would be NaN.
    gate, slope = sigmoid_and_slope(x * (1.5957691216057308 + 0.07135481627260025 * square))
    return gate, slope * (1.5957691216057308 + 0.21406444881780073 * square)


@triton.jit
def gelu_tanh(x):
    gate, _ = tanh_gate(x)
    return x * gate


@triton.jit
def gelu_tanh_backward(grad, x):
    gate, slope = tanh_gate(x)
    return grad * (gate + x * slope)


@triton.jit
def silu(x):
    gate, _ = sigmoid_and_slope(x)
    return x * gate


@triton.jit
def silu_backward(grad, x):
    gate, slope = sigmoid_and_slope(x)
    return grad * (gate + x * slope)


@triton.jit
def swiglu(gate, up):
    return silu(gate) * up


@triton.jit
def swiglu_backward(grad, gate, up):
    # silu(gate) is computed again: that is cheaper than storing it and reading it back.
    return silu_backward(grad, gate) * up, grad * silu(gate)
