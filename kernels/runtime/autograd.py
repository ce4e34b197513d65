"""The `torch.autograd.Function`s that stand between every op and autograd."""

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from ..backends.plans import Tensors
from . import library
from .public import never_compiled

if TYPE_CHECKING:
    from .op import Call, Saved


def remember(ctx: Any, call: "Call", tensors: Tensors, outputs: Tensors) -> None:
    """Store what backward and forward mode will need."""
    kept = call.op.keep(tensors, outputs)
    ctx.save_for_backward(*kept)
    ctx.save_for_forward(*kept)
    ctx.set_materialize_grads(False)
    ctx.call, ctx.inputs = call, _likeness(tensors)
    ctx.outputs = _likeness(outputs[: call.op.differentiable])


@never_compiled
def gradients(ctx: Any, needs: Any, grads: Tensors) -> Tensors:
    """Return each input's gradient, or None where it has none."""
    grads = grads[: ctx.call.op.differentiable]
    if all(grad is None for grad in grads):
        return [None] * len(needs)
    return ctx.call.op.backward(_recall(ctx, ctx.saved_tensors, needs), grads)


def _likeness(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def _recall(ctx: Any, tensors: Tensors, needs: Any) -> "Saved":
    from .op import Saved

    return Saved(ctx.call, tensors, ctx.inputs, needs)


def _set_up(ctx: Any, inputs: Any, outputs: Tensors) -> None:
    call, *tensors = inputs
    remember(ctx, call, tensors, outputs)
    ctx.mark_non_differentiable(*[t for t in outputs[call.op.differentiable :] if t is not None])


class Differentiable(torch.autograd.Function):
    """Backward and forward mode."""

    @staticmethod
    def forward(ctx: Any, call: "Call", *tensors: Any) -> Any:
        outputs = tuple(library.execute(call, tensors))
        _set_up(ctx, (call, *tensors), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *gradients(ctx, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        # PyTorch runs this method with forward mode off, so an outer jvp would see a constant.
        transforms = torch._C._functorch.get_interpreter_stack() or []
        if sum(t.key() == torch._C._functorch.TransformType.Jvp for t in transforms) > 1:
            raise NotImplementedError(
                f"{ctx.call.op.name} does not support forward mode inside forward mode. Take one "
                "of the derivatives in reverse mode, as torch.func.hessian does."
            )
        tensors = ctx.saved_tensors
        if not transforms:
            tensors = [t if t is None else forward_ad.unpack_dual(t).primal for t in tensors]
        saved = _recall(ctx, tensors, [tangent is not None for tangent in tangents])
        op = ctx.call.op
        return *op.tangents(saved, tangents, ctx.outputs), *[None] * (
            op.outputs - op.differentiable
        )


class Transformable(Differentiable):
    """The same in the form that `torch.func` asks for, which costs more host time per call."""

    @staticmethod
    def forward(call: "Call", *tensors: Any) -> Any:  # type: ignore[override]
        return tuple(library.execute(call, tensors))

    setup_context: Any = staticmethod(_set_up)

    @staticmethod
    def vmap(info: Any, dims: Any, call: "Call", *tensors: Any) -> Any:
        outputs = tuple(call.op.batch(call, tensors, dims[1:], info.batch_size))
        return outputs, tuple(None if output is None else 0 for output in outputs)


class InPlace(torch.autograd.Function):
    """Backward for an op that overwrites its first input. `before` stands for the old values."""

    @staticmethod
    def forward(ctx: Any, target: Any, call: "Call", before: Any, *others: Any) -> Any:
        outputs = call.op.run(call, (target, *others), out=target)
        ctx.mark_dirty(target)
        remember(ctx, call, (target if before is None else before, *others), outputs)
        return target

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        needs = ctx.needs_input_grad[:1] + ctx.needs_input_grad[3:]
        first, *others = gradients(ctx, needs, grads)
        return first, None, None, *others
