"""`check`: validate the arguments, run every case, and collect the report."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..runtime.choice import current, device, executor, supported_dtypes
from .cases import Case, Cases
from .compare import CONVENTIONS, Oracle, Rules
from .flushing import FlushingOracle
from .report import Report, Tally
from .trial import Refused, Trial

FAILURES_PER_CELL = 3  # Stop trying a topic in a dtype after this many failures.


def check(
    fn: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: int | Tensor | Sequence[Tensor] | None = None,
    kinks: Iterable[float] = (),
    dtypes: torch.dtype | Iterable[torch.dtype] | None = None,
    ulps: float = 4,
    atol: float = 2e-6,
    *,
    derivatives: int = 2,
    strides: bool = True,
    name: str | None = None,
) -> Report:
    """Compare `fn`, on the current backend's device, with `reference` in float64 on the CPU.

    Tries special values, kinks, every finite 16-bit value (unary elementwise ops), lengths
    around block edges, and layouts of each input and of the incoming gradient. Compares values,
    derivatives, and the output's shape, dtype and strides. Inputs must stay unchanged, and a
    second run must give the same bits. Whatever `fn` raises is a failure in the report. Metal
    flushes subnormals, so on that backend the answer for flushed inputs and results is right too.

    Args:
        fn: Takes tensors and returns a tensor. For an in-place op, clone the input first.
        reference: The same function in PyTorch. Inputs that it refuses are left out.
        inputs: How many tensors `fn` takes, all of one shape; by default, its required
            parameters. Or example tensors, which are tried as given and then fix the shapes:
            floating ones are drawn afresh in each dtype, integer ones keep their values.
        kinks: Inputs at which the function or its derivative jumps. Each is tried with its
            neighbouring floats. Where a dtype must round one, the reference in that dtype
            decides the branch.
        dtypes: By default, the backend's floating dtypes. Integer and complex ones work too.
        ulps: The error allowed, in units in the last place of the result, plus what as many
            float32 ulps of noise in the operands would cause. Zero asks for exact rounding.
        atol: A further absolute error, for float32 operands up to size one. It grows with the
            operands and shrinks with float64's precision. Zero removes it, which exposes
            cancellation near a zero of the function.
        derivatives: The highest order to compare: 0 for a forward-only kernel, 1 or 2.
        strides: Whether the output must have the reference's strides.
        name: What the report calls `fn`.
    """
    if not callable(fn) or not callable(reference):
        raise TypeError("fn and reference must be callable")
    if derivatives not in (0, 1, 2):
        raise ValueError(f"derivatives must be 0, 1 or 2, not {derivatives!r}")
    if not (0 <= ulps < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"ulps and atol must be finite and not negative, got {ulps} and {atol}")
    points = [float(kink) for kink in kinks]
    if not all(map(math.isfinite, points)):
        raise ValueError(f"kinks must be finite, got {points}")
    count, examples = _inputs(fn, reference, inputs)
    chosen = _dtypes(dtypes, examples)
    where = torch.empty(0, device=device()).device  # With its index: `mps` is not `mps:0`.
    report = Report(name or getattr(fn, "__name__", type(fn).__name__), executor(), CONVENTIONS)

    # Overflow and broadcasting are provoked on purpose, so warnings about them are noise.
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        warnings.simplefilter("ignore")
        cases = Cases(reference, count, examples, points, chosen[0])
        rules = Rules(ulps, atol, points, cases.elementwise)
        oracle = FlushingOracle if current() == "metal" else Oracle
        trial = Trial(fn, reference, rules, where, derivatives, strides, not examples, oracle)
        if examples:
            _run(trial, [cases.given()], "given", report)
        full = torch.float32 if torch.float32 in chosen else chosen[0]
        for dtype in chosen if cases.free else [full]:
            label = str(dtype).removeprefix("torch.") if cases.free else "given"
            _run(trial, cases.sweep(dtype, dtype == full), label, report)
    if trial.lacks_second:
        report.notes.append("The reference has no second derivative, so none was compared.")
    return report


def _run(trial: Trial, cases: Iterable[Case], dtype: str, report: Report) -> None:
    refusals, compared = [], 0
    for draft in cases:
        tally = report.tallies.get((draft.topic, dtype), Tally())
        if tally.failed >= FAILURES_PER_CELL:
            continue
        try:
            case = trial.complete(draft)
            if case is None:
                continue
            finding = trial.run(case)
        except Refused as refusal:
            refusals.append((draft.detail, refusal))
            continue
        compared += 1
        tally.tried += 1
        report.tallies[case.topic, dtype] = tally
        if finding:
            tally.failed += 1
            report.failures.append(trial.failure(case, finding, dtype))
    if not compared:
        raise ValueError(
            f"the reference refused every input ({dtype}); pass inputs= or dtypes= that it takes, "
            f"and let it run in float64 on the CPU. It said: {refusals[0][1]}"
        ) from refusals[0][1]
    if refusals:
        details = "; ".join(detail for detail, _ in refusals)
        report.notes.append(f"Left out in {dtype}, because the reference refuses them: {details}.")


def _required(fn: Callable[..., Tensor]) -> int:
    """How many positional parameters `fn` requires, or 0 if it does not say."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except (TypeError, ValueError):
        return 0
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in signature.parameters.values()
    )


def _inputs(
    fn: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: object
) -> tuple[int, list[Tensor]]:
    if inputs is None:
        return _required(fn) or _required(reference) or 1, []
    if isinstance(inputs, Tensor):
        inputs = [inputs]
    if isinstance(inputs, int):
        count, examples = inputs, []
    elif isinstance(inputs, Sequence) and all(isinstance(x, Tensor) for x in inputs):
        count, examples = len(inputs), list(inputs)
    else:
        raise TypeError("inputs must be a count or example tensors; bind other arguments first")
    if count < 1:
        raise ValueError("inputs must name at least one tensor")
    return count, examples


def _dtypes(
    dtypes: torch.dtype | Iterable[torch.dtype] | None, examples: Sequence[Tensor]
) -> list[torch.dtype]:
    if dtypes is None:
        real = list(supported_dtypes())
        if any(x.is_complex() for x in examples):
            return [dtype.to_complex() for dtype in real if dtype.itemsize >= 4]
        return real
    chosen = [dtypes] if isinstance(dtypes, torch.dtype) else list(dict.fromkeys(dtypes))
    if not all(isinstance(dtype, torch.dtype) for dtype in chosen):
        raise TypeError(f"dtypes must be torch dtypes, got {chosen}")
    if not chosen:
        raise ValueError("dtypes is empty, so nothing would be checked")
    return chosen
