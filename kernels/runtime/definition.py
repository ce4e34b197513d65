"""`Definition`: the parts of one op, and the step from real tensors to its launch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import private
from .choice import BACKENDS
from .overlap import refuse_overlap, refuse_unwritable
from .schema import Schema
from .strides import Tensors

Rule = Callable[..., Any]


@dataclass(eq=False)
class Definition:
    """All that the decorators of `kernels.op` have said about one op."""

    name: str
    schema: Schema
    allocate: Rule
    auxiliary: int = 0  # This many of the last outputs have no gradient.
    batched: Sequence[int] = ()  # The positions of the arguments that take a batch dimension.
    autocast: str | None = None
    lazy_bits: bool = False  # Whether the launches read conj and neg bits themselves.
    launches: dict[str, Rule] = field(default_factory=dict)  # By backend.
    operators: dict[str, Any] = field(default_factory=dict)  # By backend, in `torch.ops`.
    save: Rule | None = None
    backward: Rule | None = None
    materialize: bool = True  # Whether backward gets zeros for an output that nothing used.
    formula: Rule | None = None
    jvp: Rule | None = None
    vmap: Rule | None = None


@dataclass(slots=True)
class Call:
    """One call of an op. Backward inherits its backend from here."""

    op: Definition
    backend: str
    args: Sequence[Any]

    def with_tensors(self, tensors: Any) -> "Call":
        """Return the same call on other tensors."""
        return Call(self.op, self.backend, self.op.schema.with_tensors(self.args, tensors))


def allocate(call: Call, tensors: Tensors) -> Any:
    """Check a call and return its result, not yet filled in. The tensors may be fake."""
    op = call.op
    refuse_mixed_devices(op, tensors)
    result = op.allocate(*call.args)
    outputs = _checked_outputs(op, result, tensors)
    if missing := BACKENDS[call.backend].MISSING_DTYPES:
        for tensor in (*tensors, *outputs):
            if tensor is not None and tensor.dtype in missing:
                raise TypeError(
                    f"{op.name}: Metal has no 64-bit floats (float64), so it cannot take "
                    f"{tensor.dtype}. Convert to 32 bits, or use the triton backend."
                )
    return result


def refuse_mixed_devices(op: Definition, tensors: Tensors) -> None:
    """Raise unless all the tensors are on one device."""
    devices = [tensor.device for tensor in tensors if tensor is not None]
    for device in devices[1:]:
        if device != devices[0]:
            raise RuntimeError(
                f"{op.name}: expected all tensors to be on the same device, but found "
                f"{devices[0]} and {device}"
            )


def _checked_outputs(op: Definition, result: Any, inputs: Tensors) -> Tensors:
    schema = op.schema
    if schema.returns is None:
        right = result is None
    else:
        right = isinstance(result, schema.returns)
        if right and schema.returns is not Tensor:
            right = all(output is None or isinstance(output, Tensor) for output in result)
            right &= schema.returns is list or len(result) == schema.results
    if not right:
        raise TypeError(
            f"{op.name} is annotated to return {schema.signature.return_annotation}, but returned "
            f"{result!r:.80}. It must allocate its outputs, with x.new_empty(...) for example."
        )
    outputs = schema.outputs(result)
    if outputs and inputs:
        taken = {id(_owner(tensor)) for tensor in inputs if tensor is not None}
        for output in outputs:
            if output is not None and id(_owner(output)) in taken:
                raise RuntimeError(
                    f"{op.name} returned one of its arguments, or a view of one. Allocate a new "
                    "tensor, or return None and name that argument in `mutates`."
                )
    return outputs


def _owner(tensor: Tensor) -> Tensor:
    base = private.base_of(tensor)
    return tensor if base is None else base


def run(call: Call, tensors: Tensors, result: Any = None) -> Any:
    """Launch on real tensors, and return the result. It is allocated here unless it is given."""
    op, schema = call.op, call.op.schema
    launch = op.launches.get(call.backend)
    if launch is None:
        raise NotImplementedError(
            f"{op.name} has no {call.backend} kernel: define one, or choose the other backend "
            "with kernels.backend(...)"
        )
    written = _written(call, tensors) if schema.mutated else []
    if result is None:
        result = allocate(call, tensors)
    for destination in (*schema.outputs(result), *written):
        if destination is not None and destination.numel():
            break
    else:
        return result  # There is nothing to write, and a launch of no threads is an error in Metal.

    readable = [t if t is None else _readable(t, op.lazy_bits) for t in tensors]
    args = schema.with_tensors(call.args, readable)
    if schema.returns is not None:
        args.insert(0, result)
    if private.any_autocast_enabled() or destination.is_mps:
        with private.without_autocast():  # As it is when torch.compile runs the launch.
            BACKENDS[call.backend].run(launch, args, destination)
    else:
        BACKENDS[call.backend].run(launch, args, destination)
    if written:
        _finish_writing(written, tensors, readable)
    return result


def _readable(tensor: Tensor, lazy_bits: bool) -> Tensor:
    """Return a tensor whose memory holds its values, which is all that a kernel can see."""
    if private.is_zero_tensor(tensor):
        return stored_zero(tensor)
    if not lazy_bits and (tensor.is_neg() or tensor.is_conj()):
        return tensor.resolve_conj().resolve_neg()
    return tensor


def stored_zero(tensor: Tensor) -> Tensor:
    """Give one real element to a zero tensor without storage, such as `torch.sgn` sends back."""
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _written(call: Call, tensors: Tensors) -> list[Tensor]:
    """Return the arguments that the op mutates, having checked that a kernel can write to them."""
    schema = call.op.schema
    written = [t for t in schema.tensors(call.args, schema.mutated) if t is not None]
    by_storage = defaultdict(list)  # An optimizer has too many tensors to compare every pair.
    for tensor in tensors:
        if tensor is not None and not private.is_zero_tensor(tensor):
            by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    for destination in written:
        refuse_unwritable(destination)
        for other in by_storage[destination.untyped_storage().data_ptr()]:
            refuse_overlap(destination, other)
    return written


def _finish_writing(written: list[Tensor], tensors: Tensors, readable: Tensors) -> None:
    copies = {id(t): copy for t, copy in zip(tensors, readable, strict=True) if copy is not t}
    for destination in written:
        if id(destination) in copies:  # It has a conj or neg bit, so the kernel wrote to a copy.
            destination.detach().copy_(copies[id(destination)])
    # A kernel writes behind autograd's back. This tells it that saved copies are out of date.
    torch.autograd.graph.increment_version(written)
