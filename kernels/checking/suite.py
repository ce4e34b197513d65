"""Every public op beside PyTorch's twin, and the `python -m op_by_op check` command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops as our_ops
from ..ops.case_types import Check
from ..ops.families import families
from ..runtime.choice import available_backends, backend, device, executor, supported_dtypes
from .checker import check
from .report import Report


@dataclass(frozen=True)
class Entry(Check):
    """A family's `Check`, ready to run."""

    family: str = ""

    @property
    def name(self) -> str:
        return f"{self.op}[{self.variant}]" if self.variant else self.op

    @property
    def ours(self) -> Callable[..., Tensor]:
        return partial(self.call, getattr(our_ops, self.op))

    @property
    def twin(self) -> Callable[..., Tensor]:
        return partial(self.call, self.reference or families()[self.family].twins[self.op])

    def dtypes(self) -> list[torch.dtype]:
        """The dtypes to check on the current backend."""
        floats = supported_dtypes()
        more = [d for d in self.more_dtypes if not d.is_complex or d.to_real() in floats]
        return [*([torch.float32] if self.brief else floats), *more]

    def check(self, fn: Callable[..., Tensor] | None = None) -> Report:
        """Check `fn`, by default our op, on the current backend."""
        options: dict[str, Any] = {"name": self.name, **self.tolerance}
        return check(fn or self.ours, self.twin, self.inputs, self.kinks, self.dtypes(), **options)


def entries() -> list[Entry]:
    """Return the checker rows of every family."""
    return [
        Entry(**vars(row), family=name)
        for name, family in families().items()
        for row in family.checks
    ]


def main(ops: Sequence[str] = (), backends: Sequence[str] = ()) -> int:
    """Check `ops` (by default all) on `backends` (by default all here). Returns the exit status."""
    table, available = entries(), available_backends()
    known = list(dict.fromkeys(entry.op for entry in table))
    for kind, asked, choices in (("op", ops, known), ("backend", backends, available)):
        if unknown := [name for name in asked if name not in choices]:
            print(f"No {kind} named {', '.join(unknown)} here. Choose from: {', '.join(choices)}.")
            return 2
    if not available:
        print("No backend can run here: Triton needs Linux, and Metal a Mac or a C++ compiler.")
        return 1

    print(f"PyTorch {torch.__version__}")
    for name in available:
        with backend(name):
            print(f"{name}: {executor()}, on {device().type} tensors")
    reports = []
    for name in backends or available:
        print()
        for entry in table:
            if not ops or entry.op in ops:
                with backend(name):
                    reports.append(entry.check())
                print(f"{name:7}{entry.name:28}{'ok' if reports[-1] else 'FAILED'}", flush=True)
    failed = [report for report in reports if not report]
    for report in failed:
        print(f"\n{report}")
    print(f"\n{len(reports) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0
