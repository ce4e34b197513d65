"""Put one case to the function and the reference, and shrink it if they differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cases import Case
from .compare import CPU, Oracle, Rules
from .evaluate import Fault, Results, evaluate
from .layouts import DENSE, PERIODS, ZERO, Operand, bits, layouts_for, tiled
from .report import Failure
from .values import draw_gradient, inexact

KINDS = ("value", "gradient", "second derivative")


class Refused(Exception):
    """The reference does not take this case, so there is nothing to compare with."""


@dataclass(frozen=True)
class Finding:
    kind: str
    what: str
    got: str
    expected: str
    order: int
    index: int | None = None  # of the first wrong element, flat


@dataclass
class Trial:
    fn: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    rules: Rules
    device: torch.device
    derivatives: int
    strides: bool
    free_shapes: bool
    oracle: type[Oracle]
    lacks_second: bool = False

    def __post_init__(self) -> None:
        self.rng = torch.Generator().manual_seed(1)

    def _own(self, case: Case) -> Results:
        """The reference in the case's dtypes and layouts.

        On a GPU it is PyTorch's CUDA kernels that set the conventions. A reference that holds
        CPU tensors cannot run there, and neither can every op on MPS.
        """
        if self.device.type == "cuda":
            try:
                return evaluate(self.reference, case, self.device)
            except (RuntimeError, TypeError, Fault):
                pass
        return evaluate(self.reference, case, CPU)

    def complete(self, case: Case) -> Case | None:
        """Give `case` its gradients. None if it is about a gradient that does not exist."""
        order = min(case.order, 1 if self.lacks_second else 2, self.derivatives)
        try:
            forward = self._own(replace(case, order=order))
        except Exception as error:
            raise Refused(f"{type(error).__name__}: {error}") from error
        output = forward.output
        order = order if forward.differentiable else 0
        layout = case.gradient_layout
        if layout not in (DENSE, ZERO, *layouts_for(output)) or not order:
            if case.topic == "gradient layouts":
                return None
            layout = DENSE
        if not order:
            return replace(case, order=0, gradient_layout=DENSE)
        leaves = [op.values for op in case.operands if inexact(op.values.dtype)]
        return replace(
            case,
            order=order,
            gradient_layout=layout,
            gradient=draw_gradient(output.shape, output.dtype, self.rng),
            directions=tuple(draw_gradient(x.shape, x.dtype, self.rng) for x in leaves),
        )

    def run(self, case: Case) -> Finding | None:
        try:
            oracle = self.oracle(self.reference, case, self._own(case), self.rules)
        except Exception as error:
            if case.order == 2 and "not implemented" in str(error):
                self.lacks_second = True
                return self.run(replace(case, order=1))
            raise Refused(f"{type(error).__name__}: {error}") from error
        try:
            results = evaluate(self.fn, case, self.device)
            again = evaluate(self.fn, case, self.device) if case.repeat else results
        except Fault as fault:
            return Finding(fault.kind, fault.kind, fault.got, fault.expected, case.order)
        except Exception as error:
            # A missing second derivative must not hide a wrong value.
            if case.order == 2 and (earlier := self.run(replace(case, order=1))):
                return earlier
            raised = f"{type(error).__name__}: {error}"
            return Finding("exception", "call", raised, "no exception", case.order)
        return next(self._findings(oracle, results, again), None)

    def _findings(self, oracle: Oracle, results: Results, again: Results) -> Iterator[Finding]:
        got, own = results.output, oracle.own.output
        if got.shape != own.shape:
            yield Finding("shape", "output shape", str(tuple(got.shape)), str(tuple(own.shape)), 0)
        if got.dtype != own.dtype:
            yield Finding("dtype", "output dtype", str(got.dtype), str(own.dtype), 0)
        for key, result in results.tensors.items():
            order, label = key
            wrong, expected = oracle.wrong(key, result)
            kind = KINDS[order]
            if not wrong.any():
                wrong, kind = oracle.truncated(key, result), "rounding"
                label += " (truncated, not rounded to nearest)"
            if wrong.any():
                index = int(wrong.flatten().nonzero()[0])
                shown = [repr(x.flatten()[index].item()) for x in (result, expected)]
                position = [int(i) for i in wrong.nonzero()[0]]
                what = f"{label} at {position}" if wrong.numel() > 1 else label
                yield Finding(kind, what, shown[0], shown[1], order, index)
        for key, result in results.tensors.items():
            if again is not results and not torch.equal(bits(result), bits(again.tensors[key])):
                yield Finding(
                    "determinism", key[1], "other bits on a second run", "the same", key[0]
                )
        pairs = zip(got.shape, results.strides, oracle.own.strides, strict=True)
        if self.strides and got.numel() and any(n > 1 and a != b for n, a, b in pairs):
            ours, theirs = str(results.strides), str(oracle.own.strides)
            yield Finding("strides", "output strides", ours, theirs, 0)

    def _smaller(self, case: Case, finding: Finding) -> Iterator[Case]:
        """Cases that take less to write down, the smallest first."""
        shape, index = case.operands[0].values.shape, finding.index or 0
        if self.free_shapes and all(op.values.shape == shape for op in case.operands):
            if self.rules.elementwise:
                yield _mapped(case, lambda x: x.flatten()[index : index + 1], dense=True)
            for n in (2, 4):
                yield _mapped(case, lambda x, n=n: x[(slice(n),) * x.ndim])  # type: ignore[misc]
        for period in PERIODS[1:]:
            for start in {0, index // period * period}:

                def repeated(x: Tensor, start: int = start, period: int = period) -> Tensor:
                    return tiled(x.flatten().roll(-start)[:period], x.shape)

                yield _mapped(case, repeated)

    def failure(self, case: Case, finding: Finding, dtype: str) -> Failure:
        """Describe `finding` on the smallest case that shows the same kind of fault."""
        if finding.kind == "rounding" and self.rules.elementwise and self.free_shapes:
            # Detecting truncation needs many elements, but one is enough to reproduce it.
            if all(op.values.shape == case.operands[0].values.shape for op in case.operands):
                case = next(self._smaller(case, finding))
                finding = replace(finding, what=finding.what.partition(" at [")[0])
        elif max(op.values.numel() for op in case.operands) > 1:
            for smaller in self._smaller(case, finding):
                try:
                    found = self.run(smaller)
                except Refused:
                    continue
                if found and found.kind == finding.kind:
                    case, finding = smaller, found
                    break
        return Failure(
            topic=case.topic,
            tried=case.detail,
            dtype=dtype,
            kind=finding.kind,
            what=finding.what,
            got=finding.got,
            expected=finding.expected,
            source=_source(case, finding.order, self.device),
        )


def _mapped(case: Case, change: Callable[[Tensor], Tensor], dense: bool = False) -> Case:
    def relaid(operand: Operand) -> Operand:
        if dense:
            return Operand(change(operand.seen()))
        return replace(operand, values=change(operand.values))

    gradient_layout = DENSE if dense and case.gradient_layout != ZERO else case.gradient_layout
    return replace(
        case,
        operands=tuple(map(relaid, case.operands)),
        gradient=None if case.gradient is None else change(case.gradient),
        gradient_layout=gradient_layout,
        directions=tuple(map(change, case.directions)),
    )


def _source(case: Case, order: int, device: torch.device) -> str:
    """Python that repeats the call on `fn`, and leaves what was compared in `result`."""
    names = [f"x{i}" for i in range(len(case.operands))]
    lines = ["from math import inf, nan", "import torch"]
    lines += [op.source(name, device) for name, op in zip(names, case.operands, strict=True)]
    call = f"fn({', '.join(names)})"
    if not order or case.gradient is None:
        return "\n".join([*lines, f"result = {call}"])
    leaves = [n for n, op in zip(names, case.operands, strict=True) if inexact(op.values.dtype)]
    lines += [f"{name} = {name}.detach().requires_grad_()" for name in leaves]
    lines.append(Operand(case.gradient, case.gradient_layout).source("grad", device))
    wrt = ", ".join(leaves)
    if order == 1:
        return "\n".join([*lines, f"result = torch.autograd.grad({call}, [{wrt}], grad)"])
    lines.append("grad = grad.detach().requires_grad_()")
    lines += [Operand(v).source(f"v{i}", device) for i, v in enumerate(case.directions)]
    along = " + ".join(f"(first[{i}] * v{i}.conj()).real.sum()" for i in range(len(leaves)))
    lines.append(f"first = torch.autograd.grad({call}, [{wrt}], grad, create_graph=True)")
    lines.append(f"result = torch.autograd.grad({along}, [{wrt}, grad], allow_unused=True)")
    return "\n".join(lines)
