"""An op's derivatives: from its `backward`, from its `formula`, and forward mode from either."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from . import private
from .arguments import widened
from .choice import choosing
from .definition import Call
from .saved import Record, Saved
from .schema import flattened
from .strides import Tensors


def gradients(record: Record, saved: Saved, needs: Sequence[bool], grads: Tensors) -> Tensors:
    """Return each input tensor's gradient, given those of the differentiable outputs."""
    op = record.call.op
    # Autocast has had its say in forward, and the dtypes here must not depend on the caller's.
    with _without_autocast(grads):
        if op.backward is None:
            return _from_formula(record, saved, needs, grads)
        if op.materialize:
            pairs = zip(grads, record.outputs, strict=True)
            grads = [_zeros(*like) if grad is None and like else grad for grad, like in pairs]
        with choosing(record.call.backend):
            returned = op.backward(saved, *([list(grads)] if op.schema.returns is list else grads))
    results = _listed(record.call, returned)
    if all(needs):
        return results
    return [result if needed else None for result, needed in zip(results, needs, strict=True)]


def _without_autocast(grads: Tensors) -> AbstractContextManager[Any]:
    """Compiled autograd has Dynamo trace backward, and Dynamo knows only the slower, public way."""
    if not torch.compiler.is_dynamo_compiling():
        return private.without_autocast()
    kind = next(grad.device.type for grad in grads if grad is not None)
    return torch.autocast(kind, enabled=False)


def _listed(call: Call, returned: Any) -> Tensors:
    """Check what `backward` returned, and list one gradient, or None, for each input tensor."""
    schema = call.op.schema
    if isinstance(returned, Tensor) and len(schema.positions) == 1 and not schema.has_lists:
        return [returned]
    alone = len(schema.positions) == 1 and schema.has_lists
    values = returned if isinstance(returned, list | tuple) and not alone else [returned]
    right, results = len(values) == len(schema.positions), []
    for k, value in zip(schema.positions, values, strict=False):
        if not schema.parameters[k].is_list:
            results.append(value)
        elif value is None:
            results += [None] * len(call.args[k])
        elif isinstance(value, list | tuple) and len(value) == len(call.args[k]):
            results += value
        else:
            right = False
    if not right or not all(result is None or isinstance(result, Tensor) for result in results):
        raise TypeError(
            f"{call.op.name}.backward must return a gradient, or None, for each tensor parameter "
            f"({', '.join(schema.tensor_names)}) and for no other, and a list for a list"
        )
    return results


def _from_formula(record: Record, saved: Saved, needs: Sequence[bool], grads: Tensors) -> Tensors:
    call, name, formula = record.call, record.call.op.name, record.call.op.formula
    if formula is None:
        raise NotImplementedError(
            f"{name} cannot be differentiated: give it a backward with @{name}.backward, or its "
            f"mathematics in PyTorch ops with @{name}.formula"
        )

    def function(*tensors: Any) -> Tensors:
        outputs = flattened([formula(*call.with_tensors(tensors).args)])[: len(grads)]
        if len(outputs) < len(grads) or any(
            grad is not None and not isinstance(output, Tensor)
            for output, grad in zip(outputs, grads, strict=True)
        ):
            raise TypeError(f"{name}.formula must return a tensor for each of the op's outputs")
        return outputs

    tensors = flattened([getattr(saved, name) for name in call.op.schema.tensor_names])
    return pull_back(function, tensors, needs, grads)


def pull_back(
    function: Callable[..., Tensors], tensors: Tensors, needs: Sequence[bool], grads: Tensors
) -> Tensors:
    """Have autograd differentiate `function(*tensors)`, in float32 or wider."""
    grads = [_widen(grad) for grad in grads]

    def of_varied(*varied: Tensor) -> list[Tensor]:
        outputs = function(*map(_widen, _scatter(varied, needs, tensors)))
        pairs = zip(outputs, grads, strict=True)
        return [out.to(grad.dtype).expand(grad.shape) for out, grad in pairs if grad is not None]

    varied = [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed]
    product = torch.func.vjp(of_varied, *varied)[1]
    return _scatter(product([grad for grad in grads if grad is not None]), needs)


def tangents(record: Record, saved: Saved, given: Tensors) -> Tensors:
    """Return the forward-mode derivative of each differentiable output."""
    if (jvp := record.call.op.jvp) is not None:
        with choosing(record.call.backend):
            return [jvp(saved, *given)]

    # Backward is the linear map u -> J'u, so its own backward is v -> Jv, which is forward mode.
    needs = [tangent is not None for tangent in given]
    present = [like is not None for like in record.outputs]

    def backward(*grads: Tensor) -> list[Tensor]:
        results = gradients(record, saved, needs, _scatter(grads, present))
        return [
            _zeros(*like) if result is None else result.sum_to_size(like[0]).to(like[1])
            for result, like, needed in zip(results, record.inputs, needs, strict=True)
            if needed and like
        ]

    anywhere = [_zeros(*like).clone() for like in record.outputs if like]
    if not anywhere:
        return [None] * len(present)
    with private.without_autocast():
        product = torch.func.vjp(backward, *anywhere)[1]
        return _scatter(product([tangent for tangent in given if tangent is not None]), present)


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _widen(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to(widened(tensor.dtype))


def _scatter(values: Tensors, places: Sequence[bool], others: Tensors | None = None) -> Tensors:
    """Put `values` where `places` is true, and `others` (or None) elsewhere."""
    remaining = iter(values)
    others = others or [None] * len(places)
    return [next(remaining) if here else other for here, other in zip(places, others, strict=True)]
