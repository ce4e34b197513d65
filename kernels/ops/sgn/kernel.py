"""sgn in Triton. A complex value is a (real, imaginary) pair."""

import triton
import triton.language as tl

from ...backends.triton.helpers import divide, root


@triton.jit
def sgn_real(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def polar(z):
    """Return z / |z|, and |z| as scale * norm, because |z| itself may not be representable."""
    x, y = z
    zero = (x == 0) & (y == 0)
    scale = tl.where(zero, 1, tl.maximum(tl.abs(x), tl.abs(y)))
    x, y = divide(x, scale), divide(y, scale)  # Now the larger part is 1, and squaring is safe.
    norm = tl.where(zero | (scale == float("inf")), 1, root(x * x + y * y))
    return divide(x, norm), divide(y, norm), scale, norm


@triton.jit
def sgn_complex(z):
    cos, sin, _, _ = polar(z)
    return cos, sin


@triton.jit
def sgn_complex_backward(grad, z):
    """Keep the part of grad that is tangent to the unit circle, and divide it by |z|."""
    cos, sin, scale, norm = polar(z)
    turn = (cos * grad[1] - sin * grad[0]) / norm
    turn = tl.where((cos == 0) & (sin == 0), 0, turn)
    return divide(-sin * turn, scale), divide(cos * turn, scale)
