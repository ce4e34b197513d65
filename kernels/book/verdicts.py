"""Runs the checker for a chapter, asserts its verdict and shows its report."""

from collections.abc import Callable, Sequence
from typing import Any

from ..checking.checker import check
from ..checking.report import Report
from ..runtime import choice
from .absent import REASONS
from .page import box, emit, inline

Op = Callable[..., Any]


def usable(backend: str | None) -> tuple[str, ...]:
    """`backend` if it is available, or every available backend for None."""
    if backend is not None and backend not in REASONS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(REASONS)}")
    return tuple(name for name in choice.available_backends() if backend in (None, name))


def heading(verdict: str) -> str:
    """Call this inside a `backend` block: it says what executed the kernels."""
    return f"<b>{inline(choice.executor())}:</b> {verdict}"


def only_raises(report: Report) -> bool:
    """Such a kernel is broken rather than wrong, and shows nothing about its formula."""
    return {failure.kind for failure in report.failures} == {"exception"}


def report_box(title: str, report: Report, *, unfolded: bool = False) -> str:
    table = f'<div class="obo-scroll">{report._repr_html_()}</div>'
    details = f"<details{' open' * unfolded}><summary>{title}</summary>{table}</details>"
    return box(details, "pass" if report.ok else "fail")


def absences(backend: str | None, ran: Sequence[str]) -> str:
    names = (name for name in REASONS if backend in (None, name) and name not in ran)
    return "".join(box(f"<b>{name.title()}</b> was left out: {REASONS[name]}.") for name in names)


def _expect(ok: bool, op: Op, reference: Op, backend: str | None, options: dict[str, Any]) -> str:
    names = usable(backend)
    if not names:
        reason = REASONS[backend] if backend else " and ".join(REASONS.values())
        raise RuntimeError(f"nothing could be checked: {reason}")
    boxes: list[str] = []
    for name in names:
        with choice.backend(name):
            report = check(op, reference, **options)
            if report.ok != ok:
                verdict = "rejected" if ok else "accepted"
                raise AssertionError(f"the checker {verdict} this op on {name}:\n{report}")
            if only_raises(report):
                raise AssertionError(f"this op is not wrong on {name}: it does not run.\n{report}")
            cases = sum(tally.tried for tally in report.tallies.values())
            title = heading(f"{inline(report.name)} passed {cases} cases" if ok else "rejected")
            boxes.append(report_box(title, report, unfolded=not ok and not boxes))
    return "".join(boxes) + absences(backend, names)


def verify(op: Op, reference: Op, *, backend: str | None = None, **options: Any) -> None:
    """Assert that `op` passes `kernels.check` on `backend`, or on every one available."""
    where = backend or "every backend available"
    emit(_expect(True, op, reference, backend, options), f"[The checker passed on {where}]")


def refute(op: Op, reference: Op, *, backend: str | None = None, **options: Any) -> None:
    """Assert that a wrong `op` fails `kernels.check`, and show the inputs that expose it."""
    emit(_expect(False, op, reference, backend, options), "[The checker rejected this kernel]")
