"""Derivatives that no op has to write: higher orders, and forward mode."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..backends.plans import Tensors, widened

if TYPE_CHECKING:
    from .op import Saved


def differentiate_formula(saved: "Saved", grads: Tensors) -> Tensors:
    """Differentiate a backward op, by handing autograd the same mathematics in PyTorch ops."""
    call = saved.call
    grads = [None if grad is None else _wide(grad) for grad in grads]

    def formula(*varied: torch.Tensor) -> list[torch.Tensor]:
        tensors = _scatter(varied, saved.needs, saved.tensors)
        wide = [None if tensor is None else _wide(tensor) for tensor in tensors]
        outputs = call.op.formula(wide, call.scalars, call.options)
        pairs = zip(outputs, grads, strict=True)
        return [out.to(grad.dtype).expand(grad.shape) for out, grad in pairs if grad is not None]

    varied = [tensor for tensor, needed in zip(saved.tensors, saved.needs, strict=True) if needed]
    pull_back = torch.func.vjp(formula, *varied)[1]
    return _scatter(pull_back([grad for grad in grads if grad is not None]), saved.needs)


def transpose_backward(saved: "Saved", tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
    """Forward mode from backward: backward is the linear map u -> J'u, and its own is v -> Jv."""
    present = [like is not None for like in outputs]
    given = [tangent for tangent in tangents if tangent is not None]

    def backward(*grads: torch.Tensor) -> list[torch.Tensor]:
        results = saved.call.op.backward(saved, _scatter(grads, present))
        return [result for result, needed in zip(results, saved.needs, strict=True) if needed]

    device = given[0].device
    anywhere = [torch.zeros(like[0], dtype=like[1], device=device) for like in outputs if like]
    return _scatter(torch.func.vjp(backward, *anywhere)[1](given), present)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(widened(tensor.dtype))


def _scatter(values: Tensors, places: Sequence[bool], others: Tensors | None = None) -> Tensors:
    """Put `values` where `places` is true, and `others` (or None) elsewhere."""
    remaining = iter(values)
    others = others or [None] * len(places)
    return [next(remaining) if here else other for here, other in zip(places, others, strict=True)]
