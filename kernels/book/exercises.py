"""Exercises that are graded in the notebook."""

from collections.abc import Callable
from html import escape
from typing import Any

from ..checking.checker import check
from ..runtime import choice
from .absent import REASONS
from .page import box, emit, inline
from .verdicts import Op, absences, heading, only_raises, report_box, usable


class Exercise:
    """A task whose answer is graded by `kernels.check(answer, reference, **options)`.

    It is graded on `backend`, or on every one available. An answer that the checker cannot judge
    takes `test` in place of `reference`: a function of the answer that asserts, with messages.
    """

    def __init__(
        self,
        name: str,
        reference: Op | None = None,
        *,
        backend: str | None = None,
        test: Callable[[Any], object] | None = None,
        **options: Any,
    ) -> None:
        if (reference is None) == (test is None):
            raise TypeError("an exercise takes either a reference or a test")
        if test is not None and options:
            raise TypeError(f"{', '.join(options)} would go to the checker, which a test replaces")
        usable(backend)
        self.name = name
        self._reference = reference
        self._backend = backend
        self._test = test
        self._options = options

    def _judge(self, answer: Any) -> tuple[str, str]:
        """What is wrong with `answer` on the current backend ("" if nothing), and the HTML."""
        if self._reference is not None:
            report = check(answer, self._reference, **self._options)
            if only_raises(report):
                raise RuntimeError(report.failures[0].summary)
            if report.ok:
                return "", report_box(heading("passed"), report)
            first = report.failures[0]
            example = box(
                f"{heading(inline(first.summary))}<pre>{escape(first.source)}</pre>", "fail"
            )
            return str(report), example + report_box("The whole report", report)
        assert self._test is not None
        try:
            self._test(answer)
        except AssertionError as error:
            problem = str(error) or "an assertion failed"
            title = heading("failed") if self._backend else ""
            return problem, box(f"{title}<pre>{escape(problem)}</pre>", "fail")
        # A test that names no backend may be pure Python, so its verdict names no executor.
        return "", box(heading("passed"), "pass") if self._backend else ""

    def _grade(self, answer: Any) -> tuple[str, str]:
        names = usable(self._backend)
        if not names:
            raise RuntimeError(f"nothing could be graded: {REASONS[self._backend or 'metal']}")
        boxes = ""
        for name in names:
            with choice.backend(name):
                problem, markup = self._judge(answer)
            if problem:
                return problem, boxes + markup
            boxes += markup
        return "", boxes + absences(self._backend, names)

    def _say(self, verdict: str, markup: str) -> None:
        title = f"<div><b>{inline(self.name)}: {verdict}.</b></div>"
        emit(title + markup, f"[Exercise {self.name}: {verdict}]")

    def grade(self, answer: Any) -> None:
        """Say whether `answer` is right, and if not, where it fails. "Run All" goes on anyway."""
        try:
            problem, markup = self._grade(answer)
        except Exception as error:  # the reader's own code, so it could be anything
            message = escape(f"{type(error).__name__}: {error}")
            self._say("does not run", box(f"<pre>{message}</pre>", "fail"))
        else:
            self._say("not solved yet" if problem else "solved", markup)

    def solution(self, answer: Any) -> None:
        """Assert that the book's own `answer` is right."""
        problem, markup = self._grade(answer)
        if problem:
            raise AssertionError(f"the solution to {self.name!r} fails:\n{problem}")
        self._say("the solution passes", markup)
