"""cross_entropy's forward and backward operators, and their derivatives."""

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import symbolic, widened
from ...runtime.op import op
from ...runtime.saved import Saved
from ...runtime.sharding import Labelling
from ...runtime.strides import Tensors, empty_result
from . import launches


@op(auxiliary=2)
def cross_entropy_forward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the loss, three statistics for each row, and for a mean its divisor."""
    if not symbolic(smoothing) and not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    rows, wide = (x.shape[0], *x.shape[2:]), widened(dtype)
    return (
        x.new_empty(rows if reduction == "none" else (), dtype=dtype),
        x.new_empty((*rows, 3), dtype=wide),
        x.new_empty((), dtype=wide) if reduction == "mean" else None,
    )


def _sharding(
    x: Tensor,
    target: Tensor,
    weight: Any,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    *_: Any,
) -> Labelling:
    rows = [0, *range(2, x.dim())]
    of_x = [0, None, *rows[1:]]
    of_target = of_x if target.is_floating_point() else rows
    return [of_x, of_target, [None]], rows if reduction == "none" else ()


cross_entropy_forward.definition.sharding = _sharding
cross_entropy_forward.triton(launches.triton_forward)
cross_entropy_forward.metal(launches.metal_forward)
cross_entropy_forward.definition.replayable = True


@cross_entropy_forward.save
def _(out: Tensors, x: Tensor, target: Tensor, weight: Any, *args: Any) -> dict[str, Any]:
    return {"inputs": (x, target, weight), "stats": out[1], "divisor": out[2]}


@cross_entropy_forward.backward
def _(saved: Saved, grad: Tensor) -> Tensors:
    wanted = [name in saved.needs_grad for name in ("x", "target", "weight")]
    options = saved.smoothing, saved.ignore_index, wanted
    return cross_entropy_backward(*saved.inputs, grad, saved.stats, saved.divisor, *options)


@op
def cross_entropy_backward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    stats: Tensor,
    divisor: Tensor | None,
    smoothing: float,
    ignore_index: int,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of the logits, the target and the class weights, where wanted."""
    dx, dtarget, dweight = (
        empty_result(t.shape, [t], t.dtype) if w and t is not None else None
        for t, w in zip((x, target, weight), wanted, strict=True)
    )
    return dx, dtarget, dweight


cross_entropy_backward.triton(launches.triton_backward)
cross_entropy_backward.metal(launches.metal_backward)
cross_entropy_backward.definition.replayable = True


@cross_entropy_backward.formula
def _(
    x: Tensor,
    target: Tensor,
    weight: Any,
    grad: Tensor,
    stats: Tensor,
    divisor: Tensor | None,
    smoothing: float,
    ignore_index: int,
    wanted: list[bool],
) -> Tensors:
    classes = (x.shape[1], *[1] * (x.dim() - 2))
    grad = grad.unsqueeze(1) if grad.dim() else grad
    scale: Any = 1 if divisor is None else 1 / divisor
    if not target.is_floating_point():
        index = target.unsqueeze(1).long()
        target = (index == torch.arange(classes[0], device=x.device).view(classes)).to(x.dtype)
        valid = (index >= 0) & (index < classes[0])
        scale = torch.where(
            index == ignore_index, 0, torch.where(valid, 1, math.nan).to(x.dtype) * scale
        )
    grad, p = grad * scale, (1 - smoothing) * target + smoothing / classes[0]
    weight = 1 if weight is None else weight.view(classes)
    q, log_softmax = weight * p, x - x.logsumexp(1, keepdim=True)
    dx = grad * (log_softmax.exp() * q.sum(1, keepdim=True) - q)
    dweight = (-grad * log_softmax * p).sum_to_size(classes).flatten()
    return dx, -grad * log_softmax * weight * (1 - smoothing), dweight
