"""Bind a function to tensors: plan the layout, and have the backend prepare its launch."""

import math
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from ..backends.plans import Function, Launch, Operand, Scalars, Tensors, widened
from . import layout
from .choice import BACKENDS


@cache
def launcher(backend: str) -> ModuleType:
    """Return a backend's launcher. Triton's can be imported only where Triton is."""
    return import_module(".launcher", BACKENDS[backend].__name__)


def _launcher_for(backend: str, function: Function) -> ModuleType:
    if getattr(function, backend) is None:
        raise NotImplementedError(
            f"{function.name} has no {backend} kernel: define one, or choose the other backend "
            "with kernels.backend(...)"
        )
    return launcher(backend)


def nothing(tensors: Tensors, scalars: Scalars) -> None:
    """The launch for tensors without elements."""


def elementwise(
    backend: str, function: Function, inputs: Tensors, outputs: Tensors, dtype: torch.dtype
) -> Launch:
    """Bind outputs = function(inputs). An input that is None reads as 1, like a missing weight."""
    shape = layout.broadcast_shape(outputs)
    if 0 in shape:
        return nothing
    sources = [layout.describe(tensor, shape, absent=1.0) for tensor in inputs]
    plan = layout.plan(shape, sources, [layout.describe(t, shape) for t in outputs], dtype)
    return _launcher_for(backend, function).elementwise(function, plan)


def total(
    backend: str,
    function: Function,
    inputs: Tensors,
    output: torch.Tensor,
    dtype: torch.dtype,
    divisor: int = 1,
) -> Launch:
    """Bind output = sum(function(inputs)) / divisor, added in the same order on every run.

    Each program writes one partial sum. If there are several, they are summed in the same way.
    """
    shape = layout.broadcast_shape(inputs)
    if 0 in shape:

        def fill(tensors: Tensors, scalars: Scalars) -> None:
            tensors[-1].fill_(0.0 if divisor else math.nan)

        return fill
    module, wide = _launcher_for(backend, function), widened(dtype)
    sources = [layout.describe(tensor, shape, absent=1.0) for tensor in inputs]

    def summing_into(target: torch.Tensor, by: int) -> tuple[Launch, int]:
        result = layout.describe(target, target.shape)._replace(strides=(0,) * len(shape))
        return module.total(function, layout.plan(shape, sources, [result], dtype), by)

    launch, programs = summing_into(output, divisor)
    if programs == 1:
        return launch
    like = torch.empty(programs, dtype=wide, device="meta")
    first, _ = summing_into(like, 1)
    second = total(backend, module.IDENTITY, [like], output, wide, divisor)

    def both(tensors: Tensors, scalars: Scalars) -> None:
        partials = torch.empty(programs, dtype=wide, device=tensors[0].device)
        first((*tensors[:-1], partials), scalars)
        second((partials, tensors[-1]), ())

    return both


def rows(
    backend: str,
    function: Function,
    shape: Sequence[int],
    along: Sequence[int],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    dtype: torch.dtype,
) -> Launch:
    """Bind a row op. Its outputs are listed as values, then column sums, then statistics.

    Column sums are contiguous. Each program sums its own rows, and a second launch adds those up.
    """
    module, wide = _launcher_for(backend, function), widened(dtype)
    sums = [k for k, o in enumerate(outputs) if o.role == "column_sum" and o.constant is None]
    if 0 in shape:

        def clear(tensors: Tensors, scalars: Scalars) -> None:
            for k in sums:
                tensors[len(inputs) + k].zero_()

        return clear
    staged = [o._replace(dtype=wide) if k in sums else o for k, o in enumerate(outputs)]
    first, programs = module.rows(function, layout.plan_rows(shape, along, inputs, staged, dtype))
    if not sums:
        return first
    length = math.prod(shape[dim] for dim in along)
    second = {
        len(inputs) + k: rows(
            backend,
            module.ROW_SUM,
            (programs, length),
            [0],
            [Operand(wide, (length, 1))],
            [Operand(outputs[k].dtype, (0, 1), role="statistic")],
            wide,
        )
        for k in sums
    }

    def both(tensors: Tensors, scalars: Scalars) -> None:
        operands = list(tensors)
        for k in second:
            operands[k] = torch.empty(programs, length, dtype=wide, device=tensors[0].device)
        first(operands, scalars)
        for k, add_up in second.items():
            add_up((operands[k], tensors[k]), ())

    return both
