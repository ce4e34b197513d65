"""What counts as the right answer: the tolerance, and the conventions that are left out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from .cases import Case
from .evaluate import Results, evaluate
from .layouts import ZERO, Operand
from .values import inexact, widen

CPU = torch.device("cpu")

CONVENTIONS = (
    "the sign of zero, and which part of a complex number is NaN or infinite",
    "derivatives at NaN, where PyTorch's own loops disagree, and incoming gradients that are "
    "not finite",
    "first derivatives that the reference leaves NaN or infinite at an infinite input",
    "second derivatives at an infinite input, where the reference's overflow, or where it has "
    "none (hardsigmoid)",
    "elementwise float64 results that the reference's own overflow makes NaN, at an input beyond "
    "700 in size: nothing wider could say what is right",
    "float64 derivatives of hardsigmoid and celu beyond float32 accuracy: PyTorch rounds their "
    "constants",
    "differences below about 1e-36 (float64: 1e-306), as GPUs flush subnormals (unless ulps=0)",
    "on Metal, whether a subnormal float32 or bfloat16 input or result is kept or taken for zero, "
    "and so whether infinity times a factor below about 1e-36 is infinite or NaN",
    "strides of gradients, of empty outputs and of size-1 dimensions",
)
ROUNDED_CONSTANTS = ("HardsigmoidBackward", "CeluBackward")
NEGLIGIBLE = 128  # A difference of up to this many times the smallest normal float is not compared.


@dataclass(frozen=True)
class Rules:
    ulps: float
    atol: float
    kinks: Sequence[float]
    elementwise: bool


def in_float64(case: Case, nudge: Callable[[Tensor], Tensor] = lambda x: x) -> Case:
    """The same numbers, dense and in float64."""

    def convert(values: Tensor) -> Tensor:
        return nudge(widen(values)) if inexact(values.dtype) else values

    gradient = case.gradient
    if gradient is not None:
        gradient = convert(Operand(gradient, case.gradient_layout).seen())
    return Case(
        case.topic,
        case.detail,
        tuple(Operand(convert(operand.seen())) for operand in case.operands),
        case.order,
        gradient=gradient,
        directions=tuple(convert(direction) for direction in case.directions),
    )


def _size(tensor: Tensor) -> Tensor:
    """Magnitudes in float64, with zero for what is not finite."""
    return widen(tensor).abs().double().nan_to_num(0.0, 0.0, 0.0)


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring floats of `dtype` at each value: one ulp."""
    info = torch.finfo(dtype)
    return info.eps * _size(values).clamp(info.tiny, info.max).log2().floor().exp2()


def _close(got: Tensor, target: Tensor, slack: Tensor, dtype: torch.dtype) -> Tensor:
    close = (got == widen(target.to(dtype))) | ((got - target).abs() <= slack) & got.isfinite()
    if got.is_complex():
        return close | ~got.isfinite() & ~target.to(dtype).isfinite()
    # If the tolerance reaches past the largest finite float, a correct result may be infinite.
    largest = torch.finfo(dtype).max
    on_the_edge = (target.abs() + slack > largest) & (target.abs() != largest)
    return close | got.isnan() & target.isnan() | on_the_edge & (got == target.sign() * math.inf)


class Oracle:
    """The reference's answers on one case: `exact` in float64, `own` in the case's dtypes."""

    def __init__(
        self, reference: Callable[..., Tensor], case: Case, own: Results, rules: Rules
    ) -> None:
        self.reference, self.case, self.own, self.rules = reference, case, own, rules
        self.exact = evaluate(reference, in_float64(case), CPU)
        self.inputs = [op.seen() for op in case.operands if inexact(op.values.dtype)]
        floats = [x.dtype for x in [*self.inputs, own.output] if inexact(x.dtype)]
        self.eps = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)

    @cached_property
    def condition(self) -> dict[tuple[int, str], Tensor]:
        """How far each result moves per unit of relative noise in the operands.

        A correct kernel rounds its intermediate values, and this estimates the error that results.
        It is large for exp(80), for a row with a large mean, and for a long sum that cancels. The
        slope is measured between two points on the same side of the input, so that a jump at the
        input itself does not widen the tolerance.
        """
        step = 2.0**-30

        def nudged(seed: int, amount: float) -> dict[tuple[int, str], Tensor]:
            rng = torch.Generator().manual_seed(seed)

            def nudge(x: Tensor) -> Tensor:
                return x * (1 + amount * torch.randn(x.shape, dtype=x.dtype, generator=rng))

            return evaluate(self.reference, in_float64(self.case, nudge), CPU).tensors

        slopes: dict[tuple[int, str], Tensor] = {}
        for seed in range(6):
            near, far = nudged(seed, step), nudged(seed, 2 * step)
            for key in near:
                slope = _size(_size(far[key] - near[key]) / step)
                slopes[key] = slope.maximum(slopes.get(key, slope))
        return slopes

    def per_result(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        """For each element of a result, the largest value in `parts` that can affect it."""
        aligned = self.rules.elementwise and all(part.shape == like.shape for part in parts)
        largest = [part if aligned else part.max() for part in parts if part.numel()]
        return reduce(torch.maximum, largest, torch.tensor(False))

    def _skipped(self, order: int, exact: Tensor, own: Tensor) -> Tensor:
        """The elements that CONVENTIONS leaves out."""
        lost = torch.tensor(False)
        if self.rules.elementwise and self.eps == torch.finfo(torch.float64).eps:
            large = self.per_result([_size(x) > 700 for x in self.inputs], exact)
            lost = exact.isnan() & large & ~self.per_result([x.isnan() for x in self.inputs], exact)
        if order == 0:
            return lost
        undefined = ~exact.isfinite() | ~own.isfinite()
        infinite = self.per_result([~x.isfinite() for x in self.inputs], exact)
        if order == 2:
            return infinite | undefined
        at_nan = self.per_result([x.isnan() for x in self.inputs], exact)
        return lost | at_nan | infinite & undefined

    def _on_rounded_kink(self) -> Tensor:
        """Where a unary op's input is the rounded value of a kink that its dtype cannot hold."""
        if not self.rules.elementwise or len(self.case.operands) != 1 or not self.inputs:
            return torch.tensor(False)
        kinks = torch.tensor(self.rules.kinks, dtype=torch.float64)
        rounded = widen(kinks.to(self.inputs[0].dtype))
        return (widen(self.inputs[0])[..., None] == rounded[rounded != kinks]).any(-1)

    def wrong(self, key: tuple[int, str], result: Tensor) -> tuple[Tensor, Tensor]:
        """Which elements of `result` are wrong, and what was expected."""
        order, dtype, (ulps, atol) = key[0], result.dtype, (self.rules.ulps, self.rules.atol)
        if not inexact(dtype):
            return result != self.own.tensors[key], self.own.tensors[key]
        got, exact, own = map(widen, (result, self.exact.tensors[key], self.own.tensors[key]))

        # Kernels compute in float32 unless everything is float64.
        single = torch.finfo(torch.float32)
        rounded_constants = order > 0 and self.exact.node.startswith(ROUNDED_CONSTANTS)
        work = single if self.eps >= single.eps or rounded_constants else torch.finfo(torch.float64)
        scale = self.per_result([_size(x) for x in self.inputs], got).double().clamp(min=1)
        if self.rules.elementwise and len(self.inputs) == 1:
            # The absolute tolerance grows with the input. Without a limit, it would accept any
            # result at all for sigmoid(1e30).
            scale = scale.clamp(max=16)
        if order and self.case.gradient_layout == ZERO:
            scale = scale * 0
        slack = atol * (work.eps / single.eps) * scale
        if ulps:
            # A GPU may flush an intermediate value such as exp(-88) to zero. The result is then
            # zero too, even if multiplying by the input would have made it a normal float.
            slack = slack + NEGLIGIBLE * work.tiny
        # A 16-bit derivative may be built from saved or intermediate 16-bit tensors.
        coarse = order > 0 and self.eps > single.eps
        if coarse and atol:
            slack = slack + self.eps * scale.clamp(max=4)
        slack = slack + ulps * _spacing(exact, dtype)

        skipped = self._skipped(order, exact, own)
        disagree = ~_close(own, exact, slack, dtype)
        # A kink such as 0.3 is rounded to the input's dtype. An input equal to that rounded value
        # is on the kink in its own dtype, but to one side of it in float64. If the two runs of
        # the reference then take different branches, the one in the input's dtype is expected.
        rebranched = disagree & self._on_rounded_kink()
        rebranched &= (own - exact).abs() > 4 * self.eps * scale
        # The reference ran twice: in float64 (`exact`) and in the input's dtype (`own`). If the
        # two differ by more than an eighth of the value, rounding error cannot be the cause. In
        # the input's dtype the reference overflowed, flushed a tiny value to zero, or took the
        # other branch at a kink. A correct kernel may do the same, so either answer is accepted.
        jumped = disagree & ~((own - exact).abs() <= exact.abs() / 8) | ~own.isfinite()
        expected = torch.where(rebranched, own, exact)
        own_slack = slack + ulps * (_spacing(own, dtype) - _spacing(exact, dtype))
        like_own = _close(got, own, own_slack, dtype)
        right = skipped | _close(got, expected, slack, dtype) | jumped & like_own
        # Estimating the condition takes a dozen runs of the reference, so do it only when needed.
        if ulps and not right.all():
            condition = self.condition[key]
            slack = slack + ulps * (self.eps / 2 if coarse else work.eps) * condition
            if coarse:
                slack = slack + 2 * _size(own - exact) * ~jumped * ~rebranched
            # The reference may round a parameter, such as softshrink's lambda, to 16 bits.
            explained = (own - exact).abs() <= slack + ulps * self.eps * condition
            right |= _close(got, expected, slack, dtype) | explained & like_own
        return ~right, expected

    def truncated(self, key: tuple[int, str], result: Tensor) -> Tensor:
        """Where a 16-bit result was truncated instead of rounded, if nearly all of them were.

        Truncation is off by less than one ulp, so the tolerance accepts it. But it always moves a
        value toward zero, and that bias adds up in a long sum.
        """
        nowhere = torch.zeros(result.shape, dtype=torch.bool)
        if result.dtype not in (torch.float16, torch.bfloat16) or key[0] == 2:
            return nowhere
        exact = self.exact.tensors[key].float()
        nearest = exact.to(result.dtype)
        rounds_up = (nearest.abs() > exact.abs() * (1 + 2**-16)) & nearest.isfinite()
        rounds_up &= (exact.abs() > 2**-10) & (self.own.tensors[key] == nearest)
        cut = rounds_up & (result == nearest.nextafter(torch.zeros_like(nearest)))
        return cut if rounds_up.sum() >= 64 and cut.sum() > 0.95 * rounds_up.sum() else nowhere
