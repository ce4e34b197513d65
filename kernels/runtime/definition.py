"""`Definition`: the parts of one op, and one call of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from . import private
from .choice import BACKENDS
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
    replayable: bool = False  # Whether the Triton launch only allocates and starts our kernels.
    launches: dict[str, Rule] = field(default_factory=dict)  # By backend.
    operators: dict[str, Any] = field(default_factory=dict)  # By backend, in `torch.ops`.
    save: Rule | None = None
    backward: Rule | None = None
    materialize: bool = True  # Whether backward gets zeros for an output that nothing used.
    formula: Rule | None = None
    jvp: Rule | None = None
    vmap: Rule | None = None
    sharding: Rule | None = None  # Labels the dimensions, for DTensors: see sharding.py.


@dataclass(slots=True)
class Call:
    """One call of an op. Backward inherits its backend from here."""

    op: Definition
    backend: str
    args: Sequence[Any]

    def with_tensors(self, tensors: Any) -> "Call":
        """Return the same call on other tensors."""
        return Call(self.op, self.backend, self.op.schema.with_tensors(self.args, tensors))


def allocate(call: Call, tensors: Tensors) -> Tensors:
    """Check a call and list its outputs, not yet filled in. The tensors may be fake."""
    op = call.op
    refuse_mixed_devices(op, tensors)
    outputs = _checked_outputs(op, op.schema.call(op.allocate, call.args), tensors)
    if missing := BACKENDS[call.backend].MISSING_DTYPES:
        for tensor in (*tensors, *outputs):
            if tensor is not None and tensor.dtype in missing:
                raise TypeError(
                    f"{op.name}: Metal has no 64-bit floats (float64), so it cannot take "
                    f"{tensor.dtype}. Convert to 32 bits, or use the triton backend."
                )
    return outputs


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
    outputs = list(schema.outputs(result))
    present = [tensor for tensor in inputs if tensor is not None]
    given, allocated = {tensor.untyped_storage() for tensor in present}, set()
    for k, output in enumerate(outputs):
        if output is None:
            continue
        storage = output.untyped_storage()
        if storage in given:
            raise RuntimeError(
                f"{op.name} returned one of its arguments, or a view of one. Allocate a new "
                "tensor, or return None and name that argument in `mutates`."
            )
        if storage in allocated:
            raise RuntimeError(
                f"{op.name} returned two outputs that share memory. Allocate each one by itself."
            )
        if present and output.device != present[0].device:
            raise RuntimeError(
                f"{op.name} allocated an output on {output.device}, but its arguments are on "
                f"{present[0].device}. Use x.new_empty(...), or give device=x.device."
            )
        allocated.add(storage)
        if private.base_of(output) is not None:
            outputs[k] = output.detach()  # Autograd would let nobody write in place to a view.
    return outputs
