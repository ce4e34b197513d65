"""What else counts as right on Metal, which may take a subnormal float32 or bfloat16 for zero."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .cases import Case
from .compare import CPU, NEGLIGIBLE, Oracle, in_float64
from .evaluate import Results, evaluate

TINY = torch.finfo(torch.float32).tiny


def flushed(values: Tensor) -> Tensor:
    """`values` with each subnormal replaced by zero. Apple's GPUs keep those of float16."""
    if values.dtype == torch.complex64:
        return torch.complex(flushed(values.real), flushed(values.imag))
    if values.dtype not in (torch.float32, torch.bfloat16):
        return values
    return torch.where(values.abs() < TINY, values * 0, values)


def _has_subnormal(values: Tensor) -> Tensor:
    return (flushed(values) != values) & ~values.isnan()


def _with_inputs(case: Case, change: Callable[[Tensor], Tensor]) -> Case:
    operands = tuple(replace(operand, values=change(operand.values)) for operand in case.operands)
    return replace(case, operands=operands)


class FlushingOracle(Oracle):
    """Accepts the exact answer, or the one that flushing gives."""

    @cached_property
    def on_flushed_inputs(self) -> Oracle:
        case = _with_inputs(self.case, flushed)
        return Oracle(self.reference, case, evaluate(self.reference, case, CPU), self.rules)

    @cached_property
    def without_infinities(self) -> Results:
        """The exact results if each input that is infinite, or about to overflow, were 1 or -1."""
        case = _with_inputs(self.case, lambda x: torch.where(x.abs() > 1 / TINY, x.real.sign(), x))
        return evaluate(self.reference, in_float64(case), CPU)

    def wrong(self, key: tuple[int, str], result: Tensor) -> tuple[Tensor, Tensor]:
        wrong, expected = super().wrong(key, result)
        if not wrong.any():
            return wrong, expected
        subnormal_input = self.per_result([_has_subnormal(x) for x in self.inputs], result)
        nearest = expected.to(result.dtype)
        if subnormal_input.any():
            still_wrong, other = self.on_flushed_inputs.wrong(key, result)
            # A comparison takes a subnormal for zero, but selecting it keeps its bits.
            selected = flushed(result) == flushed(other.to(result.dtype))
            wrong = wrong & ~(subnormal_input & (~still_wrong | selected))
        wrong = wrong & (result != flushed(nearest))
        # A negligible factor such as silu(-88) may become zero, and zero times infinity is NaN.
        undefined = wrong & result.isnan() & (expected.isinf() | self.own.tensors[key].isinf())
        if self.rules.ulps and undefined.any():
            factor = self.without_infinities.tensors[key].abs()
            wrong = wrong & ~(undefined & (factor > 0) & (factor < NEGLIGIBLE * TINY))
        return wrong, expected
