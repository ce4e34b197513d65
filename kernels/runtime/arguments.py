"""Checks and conversions for the arguments of public ops."""

import math
import numbers
import operator
import struct
from collections.abc import Collection
from functools import reduce
from typing import Any

import torch

from . import private

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
COMPLEX = frozenset({torch.complex64, torch.complex128})


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def dtype_of(op: str, tensor: Any, accepted: Collection[torch.dtype] | None = None) -> torch.dtype:
    """Return the dtype of `tensor`, which must be a strided tensor of an accepted dtype."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{op}: expected a Tensor, but got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotImplementedError(f"{op} takes strided tensors, not sparse or nested ones")
    if accepted is not None and tensor.dtype not in accepted:
        raise unsupported(op, tensor.dtype, accepted)
    return tensor.dtype


def unsupported(op: str, dtype: torch.dtype, accepted: Collection[torch.dtype]) -> Exception:
    """Return the error for a dtype that an op does not take."""
    names = ", ".join(sorted(str(name).removeprefix("torch.") for name in accepted))
    return NotImplementedError(f'"{op}" not implemented for dtype {dtype}: it takes {names}')


def common_dtype(op: str, *tensors: Any) -> torch.dtype:
    """Promote as PyTorch does: a 0-d tensor counts only if it is of a higher kind than the rest."""
    dtypes = {dtype_of(op, tensor) for tensor in tensors}
    if len(dtypes) == 1:
        return dtypes.pop()
    everything = reduce(torch.promote_types, dtypes)
    sized = reduce(torch.promote_types, [t.dtype for t in tensors if t.dim()] or dtypes)
    return sized if torch.can_cast(everything, sized) else everything


def symbolic(value: Any) -> bool:
    """Say whether a traced graph works this number out from sizes, so that it has no value yet.

    Looking at its value would tie the graph to those sizes. It reaches the launch as a number.
    """
    return isinstance(value, _SYMBOLIC)


_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def number(op: str, name: str, value: Any) -> float:
    """Return a scalar argument as a Python int or float, unless it is symbolic."""
    if type(value) is float or (type(value) is int and -(2**63) <= value < 2**63):
        return value
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    if symbolic(value):
        return value
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise RuntimeError(f"{op}: {name}={value} cannot be converted without overflow")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    error = RuntimeError if isinstance(value, complex) else TypeError
    raise error(f"{op}: {name} must be a real number, not {type(value).__name__}")


def rounded(op: str, name: str, value: Any, dtype: torch.dtype) -> float:
    """Round a threshold to a floating dtype, so that it is compared as PyTorch compares it.

    A symbolic one is returned as it is, for the launch to round.
    """
    if symbolic(value := number(op, name, value)):
        return value
    value = float(value)
    if dtype is torch.float64 or not math.isfinite(value):
        return value
    if abs(value) > _LARGEST[dtype]:
        raise RuntimeError(
            f"{op}: {name}={value} cannot be converted to type {dtype} without overflow"
        )
    (bits,) = struct.unpack("I", struct.pack("f", value))
    if dtype is torch.bfloat16:  # The top half of a float32, with ties to even.
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    (value,) = struct.unpack("f", struct.pack("I", bits))
    return struct.unpack("e", struct.pack("e", value))[0] if dtype is torch.float16 else value


_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}


def from_the_end(op: str, dim: Any, rank: int) -> int:
    """Return `dim` as a negative index, which stays right when vmap adds a leading dimension."""
    dim, rank = operator.index(dim), max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"{op}: Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank - rank


def autocasts_to_float32(aten_name: str, tensor: torch.Tensor) -> bool:
    """Say whether autocast would run PyTorch's op in float32 on this tensor.

    Our kernels widen as they load, so they change their output dtype and need no cast copy.
    """
    if not private.any_autocast_enabled() and not tensor.is_mps:
        return False
    kind = tensor.device.type
    return (
        tensor.dtype in (torch.float16, torch.bfloat16)
        and kind != "meta"
        and torch.is_autocast_enabled(kind)
        and private.has_autocast_rule(aten_name, kind)
    )
