"""Launch a function of values over tensors: plan the layout once, and reuse the launch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..backends import triton
from ..runtime.arguments import COMPLEX, FLOATS, INTEGERS, widened
from ..runtime.definition import Rule
from ..runtime.launching import signature
from ..runtime.op import Op
from ..runtime.strides import Shape, Tensors, broadcast_shape
from .functions import Function
from .layout import Launch, describe, plan
from .metal import launcher as metal_launcher

DTYPES = FLOATS | INTEGERS | COMPLEX
_LAUNCHERS = {"triton": triton.load(__package__, "triton.launcher"), "metal": metal_launcher}

# Planning costs far more than launching, and a model repeats the same few layouts.
PLANS: dict[Any, Launch] = {}
_MOST_PLANS = 8192


def on_each_backend(op: Op, function: Function) -> Callable[[Rule], Rule]:
    """Make `launch(backend, out, *args)` the launch of `op` on each backend that has `function`."""

    def attach(launch: Rule) -> Rule:
        if function.triton is not None:
            op.triton(partial(launch, "triton"))
        if function.metal is not None:
            op.metal(partial(launch, "metal"))
        op.definition.lazy_bits = True  # A traversal applies conj and neg bits as it loads.
        op.definition.replayable = True
        return launch

    return attach


def apply(
    backend: str,
    function: Function,
    inputs: Tensors,
    outputs: Tensors,
    scalars: Sequence[float],
    dtype: torch.dtype,
) -> None:
    """Compute outputs = function(inputs, scalars), with the inputs converted to `dtype`.

    An input that is None reads as 1, like a missing weight. An output that is smaller than the
    others gets the sum of the results that broadcasting would have taken from each element.
    """
    if function.prepare is not None:
        scalars = function.prepare(backend, dtype, *scalars)
    cached(bind_apply, backend, (*inputs, *outputs), scalars, function, len(inputs), dtype)


def cached(
    bind: Callable[..., Launch],
    backend: str,
    tensors: Tensors,
    scalars: Sequence[float],
    *options: Any,
) -> None:
    """Run the launch that `bind(backend, tensors, *options)` makes for tensors of this layout."""
    key = (backend, bind, options, triton.gpu(), *map(signature, tensors))
    launch = PLANS.get(key)
    if launch is None:
        refuse_other_dtypes(tensors)
        if len(PLANS) >= _MOST_PLANS:
            PLANS.clear()
        launch = PLANS[key] = bind(backend, tensors, *options)
    launch(tensors, scalars)


def refuse_other_dtypes(tensors: Tensors) -> None:
    """Raise for a dtype that the traversals cannot load or store, such as float8."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in DTYPES:
            raise NotImplementedError(f"this op is not implemented for dtype {tensor.dtype}")


def bind_apply(
    backend: str, tensors: Tensors, function: Function, inputs: int, dtype: torch.dtype
) -> Launch:
    """Bind `apply`. Summed outputs take a launch for each shape, and the others join the first."""
    shape, launcher = broadcast_shape(tensors), _LAUNCHERS[backend]
    operands = [describe(tensor, shape) for tensor in tensors]
    whole: list[int] = []
    by_strides: dict[Shape, list[int]] = defaultdict(list)
    for k, output in enumerate(tensors[inputs:], inputs):
        if output is not None:
            summed = output.numel() != math.prod(shape)
            (by_strides[operands[k].strides] if summed else whole).append(k)
    if 0 in shape:
        return partial(_fill, [k for group in by_strides.values() for k in group], 0.0)
    if not by_strides:
        return launcher.elementwise(
            function, plan(shape, operands[:inputs], operands[inputs:], dtype)
        )

    launches = []
    for summed_outputs in by_strides.values():
        chosen = [
            t if k < inputs or k in (*whole, *summed_outputs) else None
            for k, t in enumerate(tensors)
        ]
        launches.append(_bind_sums(backend, shape, chosen, function, inputs, summed_outputs, dtype))
        whole = []

    def each(tensors: Tensors, scalars: Sequence[float]) -> None:
        for launch in launches:
            launch(tensors, scalars)

    return each


def _bind_sums(
    backend: str,
    shape: Shape,
    tensors: Tensors,
    function: Function,
    inputs: int,
    summed: list[int],
    dtype: torch.dtype,
) -> Launch:
    """Bind a launch whose `summed` outputs are dense, and laid out alike.

    If several programs share a sum, each writes a partial sum, and a further launch adds those up.
    """
    launcher, wide, count = _LAUNCHERS[backend], widened(dtype), tensors[summed[0]].numel()
    operands = [describe(t, shape)._replace(summed=k in summed) for k, t in enumerate(tensors)]
    launch, splits = launcher.summed(
        function, plan(shape, operands[:inputs], operands[inputs:], dtype)
    )
    if splits == 1:
        return launch
    operands = [o._replace(dtype=wide) if o.summed else o for o in operands]
    first, _ = launcher.summed(function, plan(shape, operands[:inputs], operands[inputs:], dtype))
    like = torch.empty(splits, count, dtype=wide, device="meta")
    second = {
        k: bind_apply(
            backend,
            (like, like.new_empty(count, dtype=tensors[k].dtype)),
            launcher.IDENTITY,
            1,
            wide,
        )
        for k in summed
    }

    def both(tensors: Tensors, scalars: Sequence[float]) -> None:
        partials = {k: tensors[k].new_empty(like.shape, dtype=wide) for k in summed}
        first([partials.get(k, tensor) for k, tensor in enumerate(tensors)], scalars)
        for k in summed:
            second[k]((partials[k], tensors[k]), ())

    return both


def bind_total(
    backend: str, tensors: Tensors, function: Function, dtype: torch.dtype, mean: bool
) -> Launch:
    """Bind last tensor = the sum or the mean of function(the others), in a fixed order."""
    count = math.prod(broadcast_shape(tensors[:-1]))
    if count == 0:
        return partial(_fill, [-1], math.nan if mean else 0.0)
    return _bind_total(backend, tensors, function, dtype, count if mean else 1)


def _bind_total(
    backend: str, tensors: Tensors, function: Function, dtype: torch.dtype, divisor: int
) -> Launch:
    """Each program writes one partial sum. If there are several, they are summed likewise."""
    *inputs, output = tensors
    shape, launcher, wide = broadcast_shape(inputs), _LAUNCHERS[backend], widened(dtype)
    sources = [describe(tensor, shape) for tensor in inputs]

    def summing_into(target: torch.Tensor, by: int) -> tuple[Launch, int]:
        result = describe(target, target.shape)._replace(strides=(0,) * len(shape))
        return launcher.total(function, plan(shape, sources, [result], dtype), by)

    launch, programs = summing_into(output, divisor)
    if programs == 1:
        return launch
    like = torch.empty(programs, dtype=wide, device="meta")
    first, _ = summing_into(like, 1)
    second = _bind_total(backend, (like, output), launcher.IDENTITY, wide, divisor)

    def both(tensors: Tensors, scalars: Sequence[float]) -> None:
        partials = tensors[0].new_empty(programs, dtype=wide)
        first((*tensors[:-1], partials), scalars)
        second((partials, tensors[-1]), ())

    return both


def _fill(places: list[int], value: float, tensors: Tensors, scalars: Sequence[float]) -> None:
    """The launch for a sum of no terms."""
    for k in places:
        tensors[k].fill_(value)
