"""Loads and stores that hide dtypes and lazy signs, and the step from an index to an offset.

PLAN is a `plan.Plan`, fixed at compile time, so every `if` on it vanishes from the GPU's code.
"""

import triton
import triton.language as tl

from ...backends.triton.helpers import multiple_of


@triton.jit
def convert(value, DTYPE: tl.constexpr):
    """Convert as PyTorch does: to nearest for floats, towards zero for integers."""
    if value.dtype != DTYPE:
        if tl.int1 == DTYPE:
            value = value != 0
        elif tl.bfloat16 == DTYPE or tl.float16 == DTYPE:
            value = value.to(tl.float32).to(DTYPE)
        elif DTYPE.is_int() and value.dtype.is_floating():
            value = value.to(tl.int64).to(DTYPE)
        else:
            value = value.to(DTYPE)
    return value


@triton.jit
def widen(value, PLAN: tl.constexpr):
    """Convert to the op's dtype, where PyTorch decides its branches, then to the arithmetic's."""
    return convert(convert(value, PLAN.dtype), PLAN.compute)


@triton.jit
def signed(value, NEGATED: tl.constexpr):
    if NEGATED:
        value = value * -1
    return value


@triton.jit
def load(pointer, offsets, mask, PLAN: tl.constexpr, k: tl.constexpr):
    """Read operand k. A complex value is a (real, imaginary) pair."""
    OPERAND: tl.constexpr = PLAN.operands[k]
    if OPERAND.absent:
        value = tl.full((), 1, PLAN.compute)
    elif OPERAND.complex:
        both = tl.expand_dims(offsets, -1) * 2 + tl.arange(0, 2)
        if OPERAND.uniform:
            real, imag = tl.load(pointer), tl.load(pointer + 1)
        elif mask is None:
            real, imag = tl.split(tl.load(pointer + both))
        else:
            real, imag = tl.split(tl.load(pointer + both, tl.expand_dims(mask, -1)))
        real, imag = widen(real, PLAN), widen(imag, PLAN)
        value = signed(real, OPERAND.negated), signed(imag, OPERAND.negated != OPERAND.conjugated)
    elif OPERAND.uniform:
        value = signed(widen(tl.load(pointer), PLAN), OPERAND.negated)
    else:
        value = signed(widen(tl.load(pointer + offsets, mask), PLAN), OPERAND.negated)
    return value


@triton.jit
def store(pointer, offsets, mask, value, PLAN: tl.constexpr, k: tl.constexpr):
    """Write operand k, rounding once."""
    OPERAND: tl.constexpr = PLAN.operands[k]
    if not OPERAND.absent:
        if PLAN.complex:
            real, imag = value
        else:
            real, imag = value, tl.zeros_like(value)
        DTYPE: tl.constexpr = pointer.dtype.element_ty
        real = signed(real, OPERAND.negated)
        if OPERAND.complex:
            imag = signed(imag, OPERAND.negated != OPERAND.conjugated)
            parts = convert(tl.join(real, imag), DTYPE)
            both = tl.expand_dims(offsets, -1) * 2 + tl.arange(0, 2)
            if mask is None:
                tl.store(pointer + both, parts)
            else:
                tl.store(pointer + both, parts, tl.expand_dims(mask, -1))
        elif tl.int1 == DTYPE:
            tl.store(pointer + offsets, (real != 0) | (imag != 0), mask)
        else:
            tl.store(pointer + offsets, convert(real, DTYPE), mask)


@triton.jit
def offset(place, strides):
    """Return where the element with coordinates `place` lies in memory."""
    total = place[0] * strides[0]
    for dim in tl.static_range(1, len(place)):
        total = total + place[dim] * strides[dim]
    return total


@triton.jit
def multiples(numbers, PLAN: tl.constexpr, k: tl.constexpr):
    """Return the numbers unchanged, and show the compiler the alignment of each."""
    result = ()
    for dim in tl.static_range(len(numbers)):
        result += (multiple_of(numbers[dim], PLAN.alignments[k][dim]),)
    return result


@triton.jit
def unpack(words, PLAN: tl.constexpr):
    """Return the op's scalars. A Python float would arrive as float32, so each comes as 64 bits."""
    scalars = ()
    for k in tl.static_range(PLAN.scalars):
        word = words[k]
        if PLAN.compute.is_floating():
            word = word.to(tl.float64, bitcast=True)
        scalars += (word.to(PLAN.compute),)
    return scalars
