"""Route a call: straight to its launch, through autograd, or through `torch.library`.

Ordinary tensors need no dispatcher, and skipping it halves the host time. Anything that watches
or wraps tensors (torch.compile, meta tensors, dispatch modes) meets a registered operator instead.
"""

import json
from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from ..backends.plans import Tensors
from . import autograd

if TYPE_CHECKING:
    from .op import Call, Op

# A copy vendored under another name gets a namespace of its own, so that both can be loaded.
_PACKAGE = __name__.rsplit(".", 2)[0]
NAMESPACE = "op_by_op" if _PACKAGE in ("kernels", "op_by_op") else f"op_by_op_{_PACKAGE.replace('.', '_')}"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_definitions: Counter[str] = Counter()

is_wrapped = torch._C._dispatch_isTensorSubclassLike
in_transform = torch._C._are_functorch_transforms_active


def needs_graph(tensors: Tensors) -> bool:
    """Say whether backward mode has to record this call."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def in_forward_mode() -> bool:
    """Say whether tensors may carry tangents."""
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def apply(call: "Call", tensors: Tensors) -> Tensors:
    """Run a call under whatever differentiation or transform is active."""
    if in_transform():
        return autograd.Transformable.apply(call, *tensors)
    if needs_graph(tensors) or in_forward_mode():
        return autograd.Differentiable.apply(call, *tensors)
    return execute(call, tensors)


def execute(call: "Call", tensors: Tensors) -> Tensors:
    """Run a call below autograd."""
    for tensor in tensors:
        if tensor is not None and (is_wrapped(tensor) or torch._C._is_tracing()):
            outputs = call.op.registered(*tensors, encode(call))
            return (outputs,) if call.op.outputs == 1 else outputs
    return call.op.run(call, tensors)


def encode(call: "Call") -> str:
    """Spell out a call's backend, scalars and options, so that one schema fits every op."""
    return json.dumps([call.backend, call.scalars, call.options], default=str)


def register(op: "Op") -> Any:
    """Register `op` as `torch.ops.op_by_op.<name>(*tensors, call)`, and return that operator."""
    from .op import Call

    # A notebook defines the same name again each time that its cell runs.
    _definitions[op.name] += 1
    name = op.name if _definitions[op.name] == 1 else f"{op.name}__{_definitions[op.name]}"
    parameters = ", ".join(["Tensor t0", *(f"Tensor? t{k}" for k in range(1, op.inputs))])
    _library.define(
        f"{name}({parameters}, str call) -> ({', '.join(['Tensor'] * op.outputs)})",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    registered = getattr(getattr(torch.ops, NAMESPACE), name).default

    @lru_cache(maxsize=256)
    def decode(text: str) -> Call:
        backend, scalars, options = json.loads(text)
        options = [getattr(torch, o[6:]) if str(o).startswith("torch.") else o for o in options]
        return Call(op, backend, tuple(scalars), tuple(options))

    def returned(outputs: Tensors) -> Any:
        return outputs[0] if op.outputs == 1 else tuple(outputs)

    def real(*args: Any) -> Any:
        return returned(op.run(decode(args[-1]), args[:-1]))

    def fake(*args: Any) -> Any:
        specs = op.checked_specs(decode(args[-1]), args[:-1])
        return returned([s and args[0].new_empty_strided(*s[:2], dtype=s.dtype) for s in specs])

    def differentiable(*args: Any) -> Any:
        # An exported graph calls the registered operator without passing through `apply`.
        if needs_graph(args[:-1]) or in_forward_mode():
            return returned(autograd.Differentiable.apply(decode(args[-1]), *args[:-1]))
        with torch._C._AutoDispatchBelowAutograd():
            return registered(*args)

    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, differentiable, "Autograd")
    torch.library.register_fake(registered, fake, lib=_library)
    for lazy in ("Conjugate", "Negative", "ZeroTensor"):  # Or the dispatcher would copy these.
        _library.impl(name, torch.library.fallthrough_kernel, lazy)
    return registered
