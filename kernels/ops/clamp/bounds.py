"""Turn scalar bounds into the four numbers that the kernels take."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...runtime.arguments import number, rounded, symbolic
from .conventions import SATURATES_INTEGERS, SHARES_TIES


def scalar_bounds(input: torch.Tensor, low: Any, high: Any) -> tuple[torch.dtype, list[float]]:
    """Return the result's dtype, and the op's scalars: the two bounds, and whether each is set."""
    dtype = input.dtype
    if not dtype.is_floating_point:
        dtype = _promoted(dtype, [bound for bound in (low, high) if bound is not None])
    scalars = [_bound("min", low, dtype), _bound("max", high, dtype)]
    return dtype, [*scalars, int(low is not None), int(high is not None)]


def kernel_bounds(
    backend: str, dtype: torch.dtype, low: float, high: float, has_low: int, has_high: int
) -> list[float]:
    """Return the two bounds, and the first and the last value that has a gradient."""
    first, last = low, high = _bound("min", low, dtype), _bound("max", high, dtype)
    if SHARES_TIES and dtype.is_floating_point:
        first = _next_above(low, dtype, backend == "metal") if has_low else low
        last = -_next_above(-high, dtype, backend == "metal") if has_high else high
    return [low, high, first, last]


def _bound(name: str, bound: Any, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point:
        return _integer(name, bound, dtype)
    if bound is None:
        return -math.inf if name == "min" else math.inf
    return rounded("clamp", name, bound, dtype)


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
    if any(isinstance(number("clamp", "a bound", b), float | torch.SymFloat) for b in bounds):
        return torch.get_default_dtype()
    if dtype == torch.bool and not all(isinstance(bound, bool) for bound in bounds):
        return torch.int64
    return dtype


def _integer(name: str, bound: Any, dtype: torch.dtype) -> int:
    if dtype == torch.bool:
        raise NotImplementedError('"clamp" with bool scalar bounds is not implemented for bool')
    if symbolic(bound):
        return bound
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
