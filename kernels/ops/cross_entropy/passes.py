"""The forward and backward launches of cross_entropy. Classes run along dimension 1."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...backends.plans import Launch, Operand, Scalars, Tensors, widened
from ...runtime import launches, layout
from ...runtime.op import Op, Options, Saved, Spec, contiguous_spec
from ...runtime.sources import Sources
from ..softmax.op import sources as softmax_sources

_sources = Sources(__package__)
_sources.metal = softmax_sources.metal + _sources.metal
_SCALARS = (float, int, int)  # label_smoothing, ignore_index, whether the targets are indices
_ONE_CLASS = _sources.row_function(
    "cross_entropy",
    _SCALARS,
    summarize="softmax_summarize",
    merge="softmax_merge",
    conclude="one_class_conclude",
)
_SPREAD = _sources.row_function(
    "cross_entropy_spread",
    _SCALARS,
    summarize="spread_summarize",
    merge="spread_merge",
    conclude="spread_conclude",
)
_MEAN = _sources.row_function(
    "weighted_mean", summarize="mean_summarize", merge="add", conclude="mean_conclude"
)
_GRADIENT = _sources.row_function(
    "cross_entropy_backward", _SCALARS, finish="cross_entropy_backward"
)


def _per_row(tensor: torch.Tensor | None, shape: Sequence[int], role: str = "value") -> Operand:
    """Describe a tensor that has no class dimension, or is a single number. None reads as 1."""
    spread = tensor.unsqueeze(1) if tensor is not None and tensor.dim() else tensor
    return layout.describe(spread, shape, absent=1.0, role=role)


def _per_class(tensor: torch.Tensor | None, shape: Sequence[int], role: str = "value") -> Operand:
    spread = None if tensor is None else tensor[(slice(None), *[None] * (len(shape) - 2))]
    return layout.describe(spread, shape, absent=1.0, role=role)


def _problem(x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> list[Operand]:
    probabilities = target.is_floating_point()
    goal = layout.describe(target, x.shape) if probabilities else _per_row(target, x.shape, "label")
    return [layout.describe(x, x.shape), goal, _per_class(weight, x.shape)]


def _reduction(
    backend: str,
    rows: torch.Tensor,
    loss: torch.Tensor,
    divisor: Any,
    reduction: str,
    weighted: bool,
) -> Launch:
    """Bind (each row's loss, each row's weight) -> (the loss, the sum of the weights)."""
    count, wide, identity = rows.numel(), rows.dtype, launches.launcher(backend).IDENTITY
    if reduction == "none":
        return launches.nothing
    if not weighted:
        by = count if reduction == "mean" else 1
        add_up = launches.total(backend, identity, [rows], loss, wide, by)
        return lambda tensors, scalars: add_up((tensors[0], tensors[2]), ())

    # One program sums both lists and divides. Lists too long for that are first summed by many.
    length = count if 0 < count <= 2**16 else 1
    results = [layout.describe(tensor, (length,), role="statistic") for tensor in (loss, divisor)]
    mean = launches.rows(backend, _MEAN, (length,), [0], [Operand(wide, (1,))] * 2, results, wide)
    if length == count:
        return mean
    add_up = launches.total(backend, identity, [rows], rows.new_empty(()), wide)

    def sums_first(tensors: Tensors, scalars: Scalars) -> None:
        sums = [tensors[0].new_empty(()) for _ in range(2)]
        for terms, total in zip(tensors[:2], sums, strict=True):
            add_up((terms, total), ())
        mean((*sums, *tensors[2:]), ())

    return sums_first


class CrossEntropy(Op):
    """(logits, target, weight) -> (loss, divisor, peak, total, mass).

    Options: the loss's dtype, the reduction, and whether the target is spread over the classes.
    """

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        shape, (dtype, reduction, _) = tensors[0].shape, options
        rows, wide = (shape[0], *shape[2:]), widened(dtype)
        loss = contiguous_spec(rows if reduction == "none" else (), dtype)
        weighted_mean = reduction == "mean" and not tensors[1].is_floating_point()
        divisor = contiguous_spec((), wide) if weighted_mean else None
        return [loss, divisor, *[contiguous_spec(rows, wide)] * 3]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        (x, target, _), (loss, _, *saved), (dtype, reduction, spread) = tensors, outputs, options
        rows, wide = (x.shape[0], *x.shape[2:]), widened(dtype)
        like, device = torch.empty(rows, dtype=wide, device="meta"), x.device
        inputs, indices = _problem(*tensors), not target.is_floating_point()
        absent, weighted = layout.describe(None, x.shape), indices and reduction == "mean"
        inputs += [inputs[k]._replace(role="picked") if indices else absent for k in (0, 2)]
        per_row = [loss if reduction == "none" else like, *saved, like if weighted else None]
        results = [_per_row(tensor, x.shape, "statistic") for tensor in per_row]
        function = _SPREAD if spread else _ONE_CLASS
        each_row = launches.rows(backend, function, x.shape, [1], inputs, results, wide)
        reduce = _reduction(backend, like, outputs[0], outputs[1], reduction, weighted)

        def launch(tensors: Tensors, scalars: Scalars) -> None:
            x, target, weight, loss, divisor, *saved = tensors
            losses = loss if reduction == "none" else torch.empty(rows, dtype=wide, device=device)
            weights = torch.empty_like(losses) if weighted else None
            each_row((x, target, weight, x, weight, losses, *saved, weights), scalars)
            reduce((losses, weights, loss, divisor), ())

        return launch

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return *tensors, *outputs[1:]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        (grad,), (x, target, weight, *statistics) = grads, saved.tensors
        if saved.call.options[1] == "mean" and target.is_floating_point():
            grad = grad.to(statistics[1].dtype) / statistics[1].numel()
        return saved.run(_BACKWARD, (x, target, weight, grad, *statistics), saved.gradient_dtypes())


class CrossEntropyBackward(Op):
    """(logits, target, weight, grad, *saved) -> three gradients. Options: their dtypes."""

    differentiable = 3

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        pairs = zip(tensors[:3], options, strict=True)
        return [
            dtype and Spec(t.shape, layout.output_strides(t.shape, [t]), dtype)
            for t, dtype in pairs
        ]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        shape = tensors[0].shape
        inputs = _problem(*tensors[:3]) + [_per_row(tensor, shape) for tensor in tensors[3:]]
        results = [layout.describe(tensor, shape) for tensor in outputs[:2]]
        results.append(_per_class(outputs[2], shape, "column_sum"))
        return launches.rows(backend, _GRADIENT, shape, [1], inputs, results, tensors[-1].dtype)

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        (x, target, weight, grad, divisor, *_), (smoothing, ignored, indices) = tensors, scalars
        classes = (x.shape[1], *[1] * (x.dim() - 2))
        grad = grad.unsqueeze(1) if grad.dim() else grad
        if indices:
            label = target.unsqueeze(1).long()
            target = (label == torch.arange(classes[0], device=x.device).view(classes)).to(x.dtype)
            valid = (label >= 0) & (label < classes[0])
            scale = torch.where(valid, 1, math.nan).to(x.dtype) / (
                1 if divisor is None else divisor
            )
            grad = grad * torch.where(label == ignored, 0, scale)
        spread = (1 - smoothing) * target + smoothing / classes[0]
        weight = 1 if weight is None else weight.view(classes)
        q, log_p = weight * spread, x - x.logsumexp(1, keepdim=True)
        grad_x = grad * (log_p.exp() * q.sum(1, keepdim=True) - q)
        grad_weight = (-grad * log_p * spread).sum_to_size(classes).flatten()
        return grad_x, -grad * log_p * weight * (1 - smoothing), grad_weight


FORWARD = CrossEntropy("cross_entropy", 3, 5)
_BACKWARD = CrossEntropyBackward("cross_entropy_backward", 8, 3)
