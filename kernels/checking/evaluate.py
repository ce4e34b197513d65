"""Run a function and its derivatives, and bring the results to the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..runtime.private import is_zero_tensor
from .cases import Case
from .layouts import Operand, bits
from .values import inexact


class Fault(Exception):
    """A failure that needs no comparison with the reference, such as a changed input."""

    def __init__(self, kind: str, got: object, expected: object) -> None:
        super().__init__(f"got {got}, expected {expected}")
        self.kind, self.got, self.expected = kind, str(got), str(expected)


@dataclass
class Results:
    """`tensors` maps a derivative's order and a label to its values. Order 0 is the output."""

    tensors: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    strides: tuple[int, ...] = ()
    node: str = ""  # the name of the output's autograd node
    differentiable: bool = False

    @property
    def output(self) -> Tensor:
        return self.tensors[0, "output"]


def _fetch(tensor: Tensor) -> Tensor:
    # A copy resolves neg and conj bits, and outlives a buffer that the function reuses.
    fetched = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return fetched if is_zero_tensor(tensor) else fetched.copy_(tensor.detach())


def _grad(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor], graph: bool
) -> Sequence[Tensor]:
    """`autograd.grad`, with zeros where an output does not depend on an input."""
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if live:
        found = torch.autograd.grad(
            [outputs[i] for i in live],
            inputs,
            [seeds[i] for i in live],
            retain_graph=True,
            create_graph=graph,
            allow_unused=True,
        )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def evaluate(fn: Callable[..., Tensor], case: Case, device: torch.device) -> Results:
    """The output of `fn` on `case`, and its derivatives up to `case.order`."""
    watched: list[tuple[str, Tensor, Tensor]] = []

    def place(name: str, operand: Operand) -> Tensor:
        view, buffer = operand.place(device)
        watched.append((name, buffer, bits(buffer)))
        return view

    inputs = [place(f"input {i}", operand) for i, operand in enumerate(case.operands)]
    leaves = {
        f"input {i}": x.requires_grad_()
        for i, x in enumerate(inputs)
        if case.order and inexact(x.dtype)
    }
    output = fn(*inputs)
    if not isinstance(output, Tensor):
        raise Fault("type", type(output).__name__, "a tensor")
    if output.device.type != device.type:
        raise Fault("device", output.device, device)
    node = output.grad_fn.name() if output.grad_fn else ""
    results = Results({(0, "output"): _fetch(output)}, output.stride(), node, output.requires_grad)

    if case.order and case.gradient is not None:
        if output.shape != case.gradient.shape:
            raise Fault("shape", tuple(output.shape), tuple(case.gradient.shape))
        if not output.requires_grad:
            hint = "an output with a grad_fn (pass derivatives=0 for a forward-only kernel)"
            raise Fault("autograd", "an output with no grad_fn", hint)
        gradient = place("the gradient", Operand(case.gradient, case.gradient_layout))
        first = _grad([output], list(leaves.values()), [gradient], graph=False)
        for name, result in zip(leaves, first, strict=True):
            results.tensors[1, f"gradient of {name}"] = _fetch(result)
        if case.order == 2:
            # Backward runs again, because it may take another path when it must build a graph.
            first = _grad([output], list(leaves.values()), [gradient.requires_grad_()], graph=True)
            leaves["the incoming gradient"] = gradient
            directions = [direction.to(device) for direction in case.directions]
            second = _grad(first, list(leaves.values()), directions, graph=False)
            for name, result in zip(leaves, second, strict=True):
                results.tensors[2, f"second derivative for {name}"] = _fetch(result)

    for name, buffer, before in watched:
        if not torch.equal(bits(buffer), before):
            raise Fault("mutation", f"a write to {name} or the memory around it", "no change")
    return results
