"""huber_loss."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ...elementwise import launches
from ...elementwise.functions import function_in
from ...elementwise.ops import empty_gradients
from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, number, symbolic, widened
from ...runtime.destinations import invoke
from ...runtime.op import op
from ...runtime.public import public
from ...runtime.saved import Saved
from ...runtime.sharding import Labelling, broadcasting, is_distributed
from ...runtime.strides import Tensors, broadcast_shape, empty_result

_FORWARD = function_in(__package__, "huber", scalars=1)
_BACKWARD = function_in(__package__, "huber_backward", scalars=2)
_REDUCTIONS = ("none", "mean", "sum")  # In the order of ATen's codes.


@op
def huber_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    delta: float,
    reduction: str,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
) -> Tensor:
    _check_delta(delta)  # One that was symbolic has its value only now.
    if reduction != "none":
        return input.new_empty((), dtype=result_dtype)
    return empty_result(broadcast_shape((input, target, weight)), [input], result_dtype)


def _sharding(
    input: Tensor, target: Tensor, weight: Any, delta: float, reduction: str, *_: Any
) -> Labelling:
    labels, of_losses = broadcasting((input, target, weight))
    return labels, of_losses if reduction == "none" else ()


huber_forward.definition.sharding = _sharding


@launches.on_each_backend(huber_forward, _FORWARD)
def launch_forward(backend: str, out: Tensor, *args: Any) -> None:
    *inputs, delta, reduction, dtype, _ = args
    if reduction == "none":
        launches.apply(backend, _FORWARD, inputs, [out], [delta], dtype)
    else:
        mean = reduction == "mean"
        launches.cached(
            launches.bind_total, backend, (*inputs, out), [delta], _FORWARD, dtype, mean
        )


@huber_forward.backward
def _(saved: Saved, grad: Tensor) -> Tensors:
    wanted = [name in saved.needs_grad for name in ("input", "target", "weight")]
    inputs = saved.input, saved.target, saved.weight
    return huber_backward(grad, *inputs, saved.delta, saved.reduction, saved.dtype, wanted)


@op
def huber_backward(
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    delta: float,
    reduction: str,
    dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """After a reduction, `grad` is one number."""
    of_input, of_target, of_weight = empty_gradients(grad, (input, target, weight), wanted)
    return of_input, of_target, of_weight


@launches.on_each_backend(huber_backward, _BACKWARD)
def launch_backward(backend: str, out: Tensors, *args: Any) -> None:
    *inputs, delta, reduction, dtype, _ = args
    launches.apply(backend, _BACKWARD, inputs, out, [delta, _count(inputs, reduction)], dtype)


@huber_backward.formula
def _(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, delta: float, reduction: str, *rest: Any
) -> Tensors:
    grad, error = grad / _count((x, target), reduction), x - target
    slope = torch.where(error.abs() < delta, error, error.detach().clamp(-delta, delta))
    grad_x = grad * slope if weight is None else grad * slope * weight
    grad_weight = (grad * slope * (error - slope / 2)).sum_to_size(x.shape)
    return grad_x.sum_to_size(x.shape), -grad_x.sum_to_size(target.shape), grad_weight


def _check_delta(delta: float) -> None:
    if not symbolic(delta) and not delta > 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta: {delta}")


def _count(tensors: Tensors, reduction: str) -> int:
    return math.prod(broadcast_shape(tensors)) if reduction == "mean" else 1


@public
def huber_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    reduction: str | int = "mean",
    delta: float = 1.0,
    weight: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the loss that is quadratic in errors below `delta`, and linear beyond.

    `reduction` is "none", "mean" or "sum" in any letter case, or ATen's 0, 1 or 2. A weighted mean
    divides by the number of elements. For a reduction, `out` may be any tensor of one element.
    """
    if type(reduction) is int and 0 <= reduction < len(_REDUCTIONS):
        reduction = _REDUCTIONS[reduction]
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction: use none, mean or sum")
    reduction, delta = reduction.lower(), number("huber_loss", "delta", delta)
    _check_delta(delta)

    result = dtype_of("huber_loss", input, FLOATS)
    dtype = result if dtype_of("huber_loss", target) == result else _promoted(input, target)
    if autocasts_to_float32("huber_loss", input):
        result = torch.float32
    if weight is not None:
        result = torch.promote_types(result, _promoted(input, weight))
        if weight.shape != input.shape:
            raise ValueError("Weights and input must have the same size.")
    if input.shape != target.shape:
        broadcast_shape((input, target))
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size "
            f"({input.shape}). They broadcast, which is often a mistake in a loss.",
            stacklevel=3,
        )

    dtype = dtype if dtype == result else torch.promote_types(dtype, result)
    if reduction == "mean" and (is_distributed(input) or is_distributed(target)):
        # Shards may differ in size, so the ranks add up their losses and divide by the whole count.
        total = huber_forward(input, target, weight, delta, "sum", dtype, widened(result))
        mean = (total / _count((input, target), reduction)).to(result)
        return mean if out is None else out.copy_(mean)
    args = (input, target, weight, delta, reduction, dtype, result)
    if isinstance(out, torch.Tensor) and reduction != "none" and out.numel() == 1:
        invoke(huber_forward, *args, out=out.view(()))
        return out
    return invoke(huber_forward, *args, out=out)


def _promoted(input: torch.Tensor, other: torch.Tensor) -> torch.dtype:
    if dtype_of("huber_loss", other).is_complex:
        raise NotImplementedError(f'"huber_loss" not implemented for dtype {other.dtype}')
    return torch.promote_types(input.dtype, other.dtype)  # PyTorch broadcasts before it promotes.
