"""Every public op beside PyTorch's twin, and the `python -m op_by_op check` command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.choice import available_backends, backend, device, executor, supported_dtypes
from .checker import check
from .report import Report
from .values import draw

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
NOT_FUNCTIONAL = {"copy_": Tensor.copy_, "contiguous": Tensor.contiguous, "sgn_": Tensor.sgn_}


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _softshrink(input: Tensor, lambd: float) -> Tensor:
    """Round lambda to the dtype as CUDA does. The CPU's kernel does so only from 2.14."""
    return F.softshrink(input, torch.tensor(lambd, dtype=input.dtype).item())


@dataclass(frozen=True)
class Entry:
    """One way to call the op named `op`: `call(op, *tensors)`, for ours and the twin alike."""

    op: str
    variant: str = ""
    call: Callable[..., Tensor] = lambda op, *tensors: op(*tensors)
    inputs: int | tuple[Tensor, ...] = 1
    kinks: tuple[float, ...] = ()
    more_dtypes: tuple[torch.dtype, ...] = ()
    brief: bool = False  # float32 alone, where another entry runs the same kernel in every dtype
    tolerance: tuple[tuple[str, float], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.op}[{self.variant}]" if self.variant else self.op

    @property
    def ours(self) -> Callable[..., Tensor]:
        return partial(self.call, getattr(import_module("..ops", __package__), self.op))

    @property
    def twin(self) -> Callable[..., Tensor]:
        special = {**NOT_FUNCTIONAL, "swiglu": _swiglu, "softshrink": _softshrink}
        op = special.get(self.op) or getattr(F, self.op, None)
        return partial(self.call, op or getattr(torch, self.op))

    def dtypes(self) -> list[torch.dtype]:
        """The dtypes to check on the current backend."""
        floats = supported_dtypes()
        more = [d for d in self.more_dtypes if not d.is_complex or d.to_real() in floats]
        return [*([torch.float32] if self.brief else floats), *more]

    def check(self, fn: Callable[..., Tensor] | None = None) -> Report:
        """Check `fn`, by default our op, on the current backend."""
        options: dict[str, Any] = {"name": self.name, **dict(self.tolerance)}
        return check(fn or self.ours, self.twin, self.inputs, self.kinks, self.dtypes(), **options)


def _with(*args: object, **kwargs: object) -> Callable[..., Tensor]:
    return lambda op, *tensors: op(*tensors, *args, **kwargs)


def _in_place(*args: object) -> Callable[..., Tensor]:
    return lambda op, x: op(x.clone(), *args)


def _copy_as(dtype: torch.dtype | None) -> Callable[..., Tensor]:
    return lambda op, x: op(torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device), x)


def _norm(op: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Tensor:
    # rms_norm's default eps depends on the dtype, so float64 would compute another function.
    return op(x, x.shape[-1:], *parameters, eps=1e-5)


def entries() -> list[Entry]:
    """The table: each op of the public API at least once."""
    rng = torch.Generator().manual_seed(0)

    def floats(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple(draw(shape, torch.float32, rng) for shape in shapes)

    def labelled(rows: int, classes: int) -> tuple[Tensor, ...]:
        target = torch.randint(classes, (rows,), generator=rng)
        target[1] = -100  # the default ignore_index
        return (*floats((rows, classes)), target)

    exact = (("ulps", 0.0), ("atol", 0.0))  # these only select or move values
    relative = (("atol", 0.0),)  # these must keep their digits near zero
    anything = (*INTEGERS, torch.bool, *COMPLEX)
    some_integers = (torch.int8, torch.int64)
    return [
        Entry("relu", kinks=(0,), more_dtypes=INTEGERS, tolerance=exact),
        Entry("leaky_relu", "", _with(0.3), kinks=(0,), tolerance=relative),
        Entry("copy_", "", _copy_as(None), more_dtypes=anything, tolerance=exact),
        Entry("copy_", "to bfloat16", _copy_as(torch.bfloat16), brief=True, tolerance=exact),
        Entry("contiguous", more_dtypes=(torch.int8, torch.complex64), brief=True, tolerance=exact),
        Entry(
            "contiguous",
            "channels_last",
            _with(memory_format=torch.channels_last),
            floats((2, 35, 5, 13)),
            tolerance=exact,
        ),
        Entry("clamp", "", _with(-0.3, 2), kinks=(-0.3, 2), tolerance=exact),
        Entry("clamp", "integers", _with(1, 5), 1, (1, 5), INTEGERS, brief=True, tolerance=exact),
        Entry("clamp", "tensor bounds", inputs=3, more_dtypes=some_integers),
        Entry("clamp_min", "", _with(0.3), kinks=(0.3,), brief=True, tolerance=exact),
        Entry("clamp_min", "tensor bound", inputs=2, brief=True),
        Entry("clamp_max", "", _with(0.3), kinks=(0.3,), brief=True, tolerance=exact),
        Entry("clamp_max", "tensor bound", inputs=2, brief=True),
        Entry("clamp_", "", _in_place(-1, 2), kinks=(-1, 2), brief=True, tolerance=exact),
        Entry("clamp_min_", "", _in_place(1), kinks=(1,), brief=True, tolerance=exact),
        Entry("clamp_max_", "", _in_place(1), kinks=(1,), brief=True, tolerance=exact),
        Entry("hardshrink", "", _with(0.3), kinks=(-0.3, 0.3), tolerance=exact),
        Entry("softshrink", "", _with(0.3), kinks=(-0.3, 0.3)),
        Entry("hardsigmoid", kinks=(-3, 3)),
        Entry("hardswish", kinks=(-3, 3)),
        Entry("elu", "", _with(2.0), kinks=(0,), tolerance=relative),
        Entry("celu", "", _with(0.3), kinks=(0,), tolerance=relative),
        Entry("selu", kinks=(0,), tolerance=relative),
        Entry("sgn", kinks=(0,), more_dtypes=anything),
        Entry("sgn_", "", _in_place(), kinks=(0,), brief=True),
        Entry("glu"),
        Entry("glu", "dim 0", _with(0), brief=True),
        Entry("gelu"),
        Entry("gelu", "tanh", _with(approximate="tanh")),
        Entry("silu"),
        Entry("swiglu", inputs=2),
        # Huber's kinks are in the difference of its inputs: each of these meets a zero.
        Entry("huber_loss", "none", _with(reduction="none", delta=0.5), 2, (-0.5, 0.5)),
        Entry("huber_loss", "mean", inputs=2, kinks=(-1, 1)),
        Entry("huber_loss", "sum", _with(reduction="sum", delta=2.0), 2, (-2, 2), brief=True),
        Entry("softmax", "", _with(-1)),
        Entry("softmax", "dim 0", _with(0), floats((67, 5)), brief=True),
        Entry("log_softmax", "", _with(-1)),
        Entry("rms_norm", "", _norm, floats((37, 67), (67,))),
        Entry("rms_norm", "no weight", _norm, brief=True),
        Entry("layer_norm", "", _norm, floats((37, 67), (67,), (67,))),
        Entry("layer_norm", "wide", _norm, floats((3, 8193), (8193,), (8193,)), brief=True),
        Entry("cross_entropy", inputs=labelled(13, 67)),
        Entry("cross_entropy", "wide", _with(reduction="none"), labelled(3, 8193), brief=True),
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
