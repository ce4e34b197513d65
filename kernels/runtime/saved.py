"""What a call leaves for its backward pass."""

from collections.abc import Mapping
from itertools import islice, repeat
from typing import Any

import torch
from torch import Tensor

from .definition import Call
from .strides import Tensors

RESERVED = "needs_grad"


class Saved:
    """An op's scalar arguments and saved values, as attributes.

    `needs_grad` maps the name of each tensor argument that wants a gradient to its dtype.
    """

    needs_grad: dict[str, torch.dtype]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name!r} was not saved for backward, which has only {', '.join(vars(self))}. "
            "Return it from the op's `save` function."
        )


def _can_have_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


class Record:
    """All but the saved tensors themselves, which autograd has to hold."""

    def __init__(self, call: Call, tensors: Tensors, outputs: Tensors) -> None:
        self.call = call.with_tensors(repeat(None))
        self.inputs = [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]
        differentiable = outputs[: len(outputs) - call.op.auxiliary]
        self.outputs = [
            (t.shape, t.dtype, t.device) if _can_have_gradient(t) else None for t in differentiable
        ]
        self.values = {p.name: call.args[k] for k, p in call.op.schema.scalars}
        self.lengths: dict[str, int | None] = {}  # Of each saved list, and None for one tensor.

    def take_tensors(self, call: Call, outputs: Tensors) -> list[Any]:
        """Ask the op what to save. Keep what is not a tensor, and return the tensors."""
        op, schema = call.op, call.op.schema
        if op.save is None or op.backward is None:
            kept: Any = {schema.names[k]: call.args[k] for k in schema.positions}
        elif not isinstance(kept := op.save(schema.result(outputs), *call.args), Mapping):
            raise TypeError(f'{op.name}.save must return a dict, such as {{"y": out}}')
        tensors = []
        for name, value in kept.items():
            if isinstance(value, Tensor):
                self.lengths[name] = None
                tensors.append(value)
            elif isinstance(value, list | tuple) and any(isinstance(v, Tensor) for v in value):
                self.lengths[name] = len(value)
                tensors += value
            else:
                self.values[name] = value
        return tensors

    def recall(self, tensors: Tensors, needs: Any) -> Saved:
        """Put the tensors back. `needs` says of each input tensor whether it wants a gradient."""
        saved, schema, remaining = Saved(), self.call.op.schema, iter(tensors)
        vars(saved).update(self.values)
        for name, length in self.lengths.items():
            setattr(
                saved, name, next(remaining) if length is None else [*islice(remaining, length)]
            )
        dtypes = (
            like[1] if needed and like else None
            for like, needed in zip(self.inputs, needs, strict=True)
        )
        wanted = schema.with_tensors(self.call.args, dtypes)
        saved.needs_grad = {}
        for k in schema.positions:
            of_each = wanted[k] if schema.parameters[k].is_list else [wanted[k]]
            if dtype := next(filter(None, of_each), None):
                saved.needs_grad[schema.names[k]] = dtype
        return saved
