"""Route a call: straight to its launch, through autograd, or through its registered operator.

Ordinary tensors need no dispatcher, and skipping it halves the host time. Anything that watches
or wraps tensors (torch.compile, meta tensors, dispatch modes) meets the operator instead.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from . import batching, derivatives, private, sharding
from .definition import Call
from .launching import run
from .saved import Record
from .strides import Tensors

_USUAL = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


def needs_graph(tensors: Tensors) -> bool:
    """Say whether backward mode has to record a call on these tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_watched(tensors: Tensors) -> bool:
    """Say whether something has to see the call as an operator."""
    for tensor in tensors:
        if tensor is not None and private.is_wrapped(tensor):
            return True
    return private.in_jit_trace()


def apply(call: Call, tensors: Tensors) -> Tensors:
    """Run a call under whatever differentiation or transform is active, and list its outputs."""
    for tensor in tensors:
        if type(tensor) not in _USUAL and sharding.is_distributed(tensor):
            return sharding.on_shards(apply, call, tensors)
    if call.op.schema.mutated:
        refuse_to_differentiate_a_write(call, tensors)
    if private.in_transform():
        return Transformable.apply(call, *tensors)
    wants_derivative = needs_graph(tensors) or private.in_forward_mode()
    # A trace can save an operator, which has its own gradient, but not an autograd.Function.
    if wants_derivative and call.op.schema.returns and not private.in_jit_trace():
        return Differentiable.apply(call, *tensors)
    return execute(call, tensors)


def execute(call: Call, tensors: Tensors) -> Tensors:
    """Run a call below autograd, and list its outputs."""
    if is_watched(tensors):
        return call.op.schema.outputs(call.op.operators[call.backend](*call.args))
    return run(call, tensors)


def refuse_to_differentiate_a_write(call: Call, tensors: Tensors) -> None:
    """Raise if autograd would have to follow what a call writes to its arguments."""
    schema = call.op.schema
    # An op that returns something may write to a buffer on the side, as batch norm does.
    concerned = schema.tensors(call.args, schema.mutated) if schema.returns else tensors
    # A batched tensor hides its tangent, but vmap's rule comes here again with the tensor inside.
    has_tangent = private.in_forward_mode() and any(
        forward_ad.unpack_dual(t).tangent is not None
        for t in concerned
        if t is not None and not private.is_batched(t)
    )
    if has_tangent or needs_graph(concerned):
        written = ", ".join(schema.names[k] for k in schema.mutated)
        raise RuntimeError(
            f"{call.op.name} writes to {written}, and autograd cannot follow that write. Call it "
            "under torch.no_grad(), or detach the arguments that require grad."
        )


def remember(ctx: Any, call: Call, tensors: Tensors, outputs: Tensors) -> None:
    """Store what backward and forward mode will need."""
    ctx.record = Record(call, tensors, outputs)
    kept = ctx.record.take_tensors(call, outputs)
    ctx.save_for_backward(*kept)
    ctx.save_for_forward(*kept)
    ctx.set_materialize_grads(False)


@private.never_compiled
def gradients(ctx: Any, needs: Any, grads: Tensors) -> Tensors:
    """Return each input's gradient, or None where it has none."""
    grads = grads[: len(ctx.record.outputs)]
    for grad in grads:
        if grad is not None:
            saved = ctx.record.recall(ctx.saved_tensors, needs)
            return derivatives.gradients(ctx.record, saved, needs, grads)
    return [None] * len(needs)


def _set_up(ctx: Any, call: Call, tensors: Tensors, outputs: Tensors) -> None:
    remember(ctx, call, tensors, outputs)
    if call.op.auxiliary:
        ctx.mark_non_differentiable(*[t for t in outputs[-call.op.auxiliary :] if t is not None])


class Differentiable(torch.autograd.Function):
    """Backward and forward mode."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        call = call.with_tensors(tensors)
        outputs = tuple(execute(call, tensors))
        _set_up(ctx, call, tensors, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *gradients(ctx, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        record, tensors = ctx.record, ctx.saved_tensors
        # PyTorch runs this method with forward mode off, so an outer jvp would see a constant.
        if private.forward_mode_depth() > 1:
            raise NotImplementedError(
                f"{record.call.op.name} does not support forward mode inside forward mode. Take "
                "one of the derivatives in reverse mode, as torch.func.hessian does."
            )
        if not private.in_transform():
            tensors = [t if t is None else forward_ad.unpack_dual(t).primal for t in tensors]
        saved = record.recall(tensors, [tangent is not None for tangent in tangents])
        return *derivatives.tangents(record, saved, tangents), *[None] * record.call.op.auxiliary


class Transformable(Differentiable):
    """The same in the form that `torch.func` asks for, which costs more host time per call."""

    @staticmethod
    def forward(call: Call, *tensors: Any) -> Any:  # type: ignore[override]
        return tuple(execute(call.with_tensors(tensors), tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, *tensors = inputs
        _set_up(ctx, call.with_tensors(tensors), tensors, output)

    @staticmethod
    def vmap(info: Any, dims: Any, call: Call, *tensors: Any) -> Any:
        outputs = tuple(batching.batch(apply, call, tensors, dims[1:], info.batch_size))
        return outputs, tuple(None if output is None else 0 for output in outputs)
