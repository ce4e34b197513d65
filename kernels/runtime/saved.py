"""What a call leaves for its backward pass."""

from itertools import repeat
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


class Record:
    """All but the saved tensors themselves, which autograd has to hold."""

    __slots__ = ("call", "inputs", "lengths", "outputs", "values")

    def __init__(self, call: Call, tensors: Tensors, outputs: Tensors) -> None:
        self.call = call.with_tensors(repeat(None))
        self.inputs = list(map(_like, tensors))
        self.outputs = list(map(_like, outputs[: len(outputs) - call.op.auxiliary]))
        self.values: dict[str, Any] = {}
        self.lengths: dict[str, int | None] = {}  # Of each saved list, and None for one tensor.
        for k, parameter in call.op.schema.scalars:
            self.values[parameter.name] = call.args[k]

    def take_tensors(self, call: Call, outputs: Tensors) -> list[Any]:
        """Ask the op what to save. Keep what is not a tensor, and return the tensors."""
        op, schema = call.op, call.op.schema
        if op.save is None or op.backward is None:
            kept: Any = {schema.names[k]: call.args[k] for k in schema.positions}
        elif not isinstance(kept := op.save(schema.result(outputs), *call.args), dict):
            raise TypeError(f'{op.name}.save must return a dict, such as {{"y": out}}')
        tensors: list[Any] = []
        for name, value in kept.items():
            if isinstance(value, (list, tuple)) and any(map(torch.is_tensor, value)):
                self.lengths[name] = len(value)
                tensors += value
            elif isinstance(value, Tensor):
                self.lengths[name] = None
                tensors.append(value)
            else:
                self.values[name] = value
        return tensors

    def recall(self, tensors: Tensors, needs: Any) -> Saved:
        """Put the tensors back. `needs` says of each input tensor whether it wants a gradient."""
        saved, schema, at = Saved(), self.call.op.schema, 0
        needs_grad: dict[str, torch.dtype] = {}
        values = {**self.values, RESERVED: needs_grad}
        for name, length in self.lengths.items():
            values[name] = tensors[at] if length is None else list(tensors[at : at + length])
            at += 1 if length is None else length
        for j, k in enumerate(schema.owners(self.call.args)):
            if needs[j] and (like := self.inputs[j]):
                needs_grad.setdefault(schema.names[k], like[1])
        for name, value in values.items():  # Older Dynamo cannot follow a write to `__dict__`.
            setattr(saved, name, value)
        return saved


def _like(tensor: Tensor | None) -> tuple[torch.Size, torch.dtype, torch.device] | None:
    """Describe a tensor's gradient, if it can have one."""
    if tensor is None or not ((dtype := tensor.dtype).is_floating_point or dtype.is_complex):
        return None
    return tensor.shape, dtype, tensor.device
