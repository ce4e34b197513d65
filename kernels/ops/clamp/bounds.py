"""Turn scalar bounds into the four numbers that the kernels take."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...runtime.arguments import number, rounded
from .conventions import SATURATES_INTEGERS, SHARES_TIES


def scalar_bounds(input: torch.Tensor, low: Any, high: Any) -> tuple[torch.dtype, list[float]]:
    """Return the result's dtype, the two bounds, and the first and last value with a gradient."""
    dtype = input.dtype
    if not dtype.is_floating_point:
        dtype = _promoted(dtype, [bound for bound in (low, high) if bound is not None])
    if not dtype.is_floating_point:
        return dtype, [_integer("min", low, dtype), _integer("max", high, dtype)] * 2
    first = lower = -math.inf if low is None else rounded("clamp", "min", low, dtype)
    last = upper = math.inf if high is None else rounded("clamp", "max", high, dtype)
    if SHARES_TIES and low is not None:
        first = _next_above(lower, dtype, input.is_mps)
    if SHARES_TIES and high is not None:
        last = -_next_above(-upper, dtype, input.is_mps)
    return dtype, [lower, upper, first, last]


@lru_cache(maxsize=256)
def _next_above(bound: float, dtype: torch.dtype, flushes_subnormals: bool) -> float:
    """Return the number for which `x >= number` means `x > bound`, in the kernels' arithmetic."""
    kind = np.float64 if dtype == torch.float64 else np.float32
    smallest_normal = float(np.finfo(kind).tiny)
    if flushes_subnormals and abs(bound) < smallest_normal:
        return smallest_normal
    with np.errstate(all="ignore"):
        return float(np.nextafter(kind(bound), kind(math.inf))) if bound < math.inf else math.nan


def _promoted(dtype: torch.dtype, bounds: list[Any]) -> torch.dtype:
    if any(isinstance(number("clamp", "a bound", bound), float) for bound in bounds):
        return torch.get_default_dtype()
    if dtype == torch.bool and not all(isinstance(bound, bool) for bound in bounds):
        return torch.int64
    return dtype


def _integer(name: str, bound: Any, dtype: torch.dtype) -> int:
    if dtype == torch.bool:
        raise NotImplementedError('"clamp" with bool scalar bounds is not implemented for bool')
    limits = torch.iinfo(dtype)
    loosest = limits.min if name == "min" else limits.max
    value = loosest if bound is None else int(bound)
    if limits.min <= value <= limits.max:
        return value
    if SATURATES_INTEGERS and (value < loosest if name == "min" else value > loosest):
        return loosest
    if not SATURATES_INTEGERS and dtype == torch.uint8 and -limits.max <= value < 0:
        return value % 256
    raise RuntimeError(
        f"clamp: {name}={value} cannot be converted to type {dtype} without overflow: it is "
        "outside the representable range"
    )
