"""huber_loss."""

import math
import warnings
from collections.abc import Sequence

import torch

from ...backends.plans import Launch, Scalars, Tensors
from ...runtime import launches, layout
from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, number
from ...runtime.calls import invoke
from ...runtime.elementwise import Backward, summed_to_inputs
from ...runtime.op import Op, Options, Saved, Spec
from ...runtime.public import public
from ...runtime.sources import Sources

_sources = Sources(__package__)
_REDUCTIONS = ("none", "mean", "sum")  # In the order of ATen's codes.


class Huber(Op):
    """(input, target, weight) -> loss. Options: the common dtype, the result's, the reduction."""

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        shape, (_, dtype, reduction) = layout.broadcast_shape(tensors), options
        if reduction != "none":
            return [Spec((), (), dtype)]
        return [Spec(shape, layout.output_strides(shape, tensors[:1]), dtype)]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        function, (dtype, _, reduction) = _sources.function("huber", 1), options
        if reduction == "none":
            return launches.elementwise(backend, function, tensors, outputs, dtype)
        count = _count(tensors, reduction)
        return launches.total(backend, function, tensors, outputs[0], dtype, count)

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        dtype, _, reduction = saved.call.options
        options = (dtype, *saved.gradient_dtypes(), reduction)
        return summed_to_inputs(saved, saved.run(_BACKWARD, (*grads, *saved.tensors), options))


class HuberBackward(Backward):
    """After a reduction the gradient is one number. The last option is the reduction."""

    batch = Op.batch  # A batch dimension must not count towards the mean.
    backward = Op.backward  # Nor may the reduction be lost, so all derivatives use the formula.

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        launch, count = (
            super().bind(backend, tensors, outputs, options),
            _count(tensors, options[-1]),
        )
        return lambda tensors, scalars: launch(tensors, (*scalars, count))

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        (grad, x, target, weight), (delta,) = tensors, scalars
        grad, error = grad / _count(tensors, options[-1]), x - target
        slope = torch.where(error.abs() < delta, error, error.detach().clamp(-delta, delta))
        grad_x = grad * slope if weight is None else grad * slope * weight
        return grad_x, -grad_x, grad * slope * (error - slope / 2)


def _count(tensors: Tensors, reduction: str) -> int:
    return math.prod(layout.broadcast_shape(tensors)) if reduction == "mean" else 1


_FORWARD = Huber("huber_loss", 3, 1)
_BACKWARD = HuberBackward("huber_loss_backward", _sources.function("huber_backward", 2), 3, None)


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
    if not delta > 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta: {delta}")

    result = dtype_of("huber_loss", input, FLOATS)
    dtype = result if dtype_of("huber_loss", target) == result else _promoted(input, target)
    if autocasts_to_float32("huber_loss", input):
        result = torch.float32
    if weight is not None:
        result = torch.promote_types(result, _promoted(input, weight))
        if weight.shape != input.shape:
            raise ValueError("Weights and input must have the same size.")
    if input.shape != target.shape:
        layout.broadcast_shape((input, target))
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size "
            f"({input.shape}). They broadcast, which is often a mistake in a loss.",
            stacklevel=3,
        )

    options = (dtype if dtype == result else torch.promote_types(dtype, result), result, reduction)
    if isinstance(out, torch.Tensor) and reduction != "none" and out.numel() == 1:
        invoke(_FORWARD, (input, target, weight), (delta,), options, out=out.view(()))
        return out
    return invoke(_FORWARD, (input, target, weight), (delta,), options, out=out)


def _promoted(input: torch.Tensor, other: torch.Tensor) -> torch.dtype:
    if dtype_of("huber_loss", other).is_complex:
        raise NotImplementedError(f'"huber_loss" not implemented for dtype {other.dtype}')
    return torch.promote_types(input.dtype, other.dtype)  # PyTorch broadcasts before it promotes.
