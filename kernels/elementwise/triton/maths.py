"""Functions that several ops need. The interpreter has no libdevice, so they are written here."""

import math

import triton
import triton.language as tl

from ...backends.triton.helpers import quick_exp

INVERSE_FACTORIALS = tl.constexpr(tuple(1 / math.factorial(n) for n in range(16)))
# A least-squares fit of Phi(-x) exp(x^2 / 2) / t in t = 1 / (1 + x / 4), highest power first.
# Its relative error is under 7e-8 for 0 <= x <= 14.5, beyond which float32 holds no Phi(-x).
TAIL = tl.constexpr(
    (
        *(0.0256158316, -0.152172619, 0.29455394, -0.203678716, 0.200073267),
        *(0.0337516335, 0.103506811, 0.0985548518, 0.0997949741),
    )
)


@triton.jit
def expm1(x):
    """exp(x) - 1. Near zero the subtraction would cancel every digit, so sum the series there."""
    TERMS: tl.constexpr = 15 if x.dtype == tl.float64 else 8
    series = x * INVERSE_FACTORIALS[TERMS]
    for n in tl.static_range(1, TERMS):
        series = (series + INVERSE_FACTORIALS[TERMS - n]) * x
    return tl.where(tl.abs(x) < 0.5, series, quick_exp(x) - 1)


@triton.jit
def sigmoid_and_slope(x):
    """s and s (1 - s), from an exponential that cannot overflow and with no 1 - s to cancel."""
    small = tl.exp(-tl.abs(x))
    large = 1 / (1 + small)
    return tl.where(x < 0, small * large, large), small * large * large


@triton.jit
def normal(x):
    """The standard normal distribution function Phi(x) and its density. They share one exp."""
    bell = quick_exp(-0.5 * x * x)
    if x.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        t = 1 / (1 + 0.25 * tl.abs(x))
        tail = t * TAIL[0]
        for n in tl.static_range(1, 9):
            tail = (tail + TAIL[n]) * t
        cdf = tl.where(x < 0, tail * bell, 1 - tail * bell)
    return cdf, bell * 0.3989422804014327
