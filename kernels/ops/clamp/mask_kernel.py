"""clamp with a one-bit mask, in Triton. Bit j of byte i belongs to element 8 i + j in memory."""

import triton
import triton.language as tl

from .kernel import clamp_scalar, passes


@triton.jit
def by_bytes(FUNCTION: tl.constexpr, pointers, count, bounds, BYTES: tl.constexpr):
    """Call FUNCTION on a block that is folded into one row of eight elements for each byte."""
    first = tl.program_id(0).to(tl.int64) * BYTES
    byte = first + tl.arange(0, BYTES)
    index = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    if (first + BYTES) * 8 <= count:  # Only the last block needs masks, which slow a load down.
        FUNCTION(*pointers, byte, index, None, None, *bounds)
    else:
        FUNCTION(*pointers, byte, index, index < count, byte * 8 < count, *bounds)


@triton.jit
def pack(x_ptr, y_ptr, mask_ptr, byte, index, live, byte_live, low, high, first, last):
    x = tl.load(x_ptr + index, live).to(low.dtype)
    tl.store(y_ptr + index, clamp_scalar(x, low, high, first, last), live)
    through = passes(x, low, high, first, last)
    if live is not None:
        through = through & live
    bits = tl.sum(through.to(tl.int32) << tl.arange(0, 8)[None, :], axis=1)
    tl.store(mask_ptr + byte, bits.to(tl.uint8), byte_live)


@triton.jit
def unpack(grad_ptr, grad_x_ptr, mask_ptr, byte, index, live, byte_live):
    grad = tl.load(grad_ptr + index, live)
    bits = tl.load(mask_ptr + byte, byte_live).to(tl.int32)
    through = (bits[:, None] >> tl.arange(0, 8)[None, :]) & 1
    tl.store(grad_x_ptr + index, tl.where(through != 0, grad, tl.cast(0.0, grad.dtype)), live)


@triton.jit
def mask_forward(
    x_ptr, y_ptr, mask_ptr, count,
    low: tl.float64, high: tl.float64, first: tl.float64, last: tl.float64, BYTES: tl.constexpr,
):  # fmt: skip
    FLOAT: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    bounds = low.to(FLOAT), high.to(FLOAT), first.to(FLOAT), last.to(FLOAT)
    by_bytes(pack, (x_ptr, y_ptr, mask_ptr), count, bounds, BYTES)


@triton.jit
def mask_backward(grad_ptr, grad_x_ptr, mask_ptr, count, BYTES: tl.constexpr):
    by_bytes(unpack, (grad_ptr, grad_x_ptr, mask_ptr), count, (), BYTES)
