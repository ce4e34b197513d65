"""The three ways to call an op: for a new result, in place, and into `out=`."""

import warnings

import torch
from torch._C._autograd import CreationMeta, _get_creation_meta

from ..backends.plans import Scalars, Tensors
from . import library
from .autograd import InPlace
from .choice import chosen, resolve
from .op import Call, Op, Options, Spec
from .overlap import refuse_overlap, refuse_self_overlap, same_storage
from .public import never_compiled


@never_compiled
def invoke(
    op: Op,
    tensors: Tensors,
    scalars: Scalars = (),
    options: Options = (),
    inplace: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run `op` on the current backend and return its first output."""
    call = Call(op, resolve(chosen.name, tensors[0].device), scalars, options)
    if inplace:
        return _in_place(call, tensors)
    if out is not None:
        return _into(call, tensors, out)
    if library.needs_graph(tensors) or _is_traced(tensors):
        return library.apply(call, tensors)[0]
    return op.run(call, tensors, statistics=False)[0]


def _in_place(call: Call, tensors: Tensors) -> torch.Tensor:
    target, *others = tensors
    traced = _is_traced(tensors)
    if traced:  # Otherwise `run` does this, once for each layout.
        call.op.checked_specs(call, tensors, target)
    _check_destination(target, others, traced)
    if traced:
        # Tracing wants ops without side effects. torch.compile removes these copies again.
        # Forward mode may save the target's tangent, which `copy_` overwrites too.
        if call.op.keeps_input or library.in_forward_mode():
            tensors = [t if t is None else t.clone() for t in tensors]
        return target.copy_(library.apply(call, tensors)[0])
    if not library.needs_graph(tensors):
        return _write(call, tensors, target)
    _check_history_can_be_rewritten(target)
    before = None
    if call.op.keeps_input:
        before = target.clone()
        others = [t.clone() if t is not None and same_storage(t, target) else t for t in others]
    return InPlace.apply(target, call, before, *others)


def _into(call: Call, tensors: Tensors, out: torch.Tensor) -> torch.Tensor:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{call.op.name}: out must be a Tensor, not {type(out).__name__}")
    if library.needs_graph((*tensors, out)):
        raise RuntimeError(
            f"{call.op.name}(): functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad."
        )
    result, traced = call.op.checked_specs(call, tensors, out)[0], _is_traced((*tensors, out))
    assert result is not None
    fits = tuple(result.shape) == out.shape
    _check_destination(out, tensors if fits else (), traced)
    if not fits:
        _resize(call, tensors, out, result, traced)
    return out.copy_(library.apply(call, tensors)[0]) if traced else _write(call, tensors, out)


def _resize(call: Call, tensors: Tensors, out: torch.Tensor, result: Spec, traced: bool) -> None:
    shapes = f"out has shape {list(out.shape)} and the result {list(result.shape)}"
    if traced and not out.is_meta:
        raise RuntimeError(f"{call.op.name}: {shapes}, and a traced call cannot resize it")
    if not traced and any(t is not None and same_storage(t, out) for t in tensors):
        raise RuntimeError(f"{call.op.name}: {shapes}; resizing it could overwrite an input")
    if out.numel():
        warnings.warn(f"An output with one or more elements was resized: {shapes}", stacklevel=6)
    out.resize_(result.shape).as_strided_(result.shape, result.strides)


def _write(call: Call, tensors: Tensors, destination: torch.Tensor) -> torch.Tensor:
    call.op.run(call, tensors, destination)
    # A kernel writes behind autograd's back. This tells it that saved copies are out of date.
    torch.autograd.graph.increment_version(destination)
    return destination


def _is_traced(tensors: Tensors) -> bool:
    for tensor in tensors:
        if tensor is not None and library.is_wrapped(tensor):
            return True
    return library.in_transform() or library.in_forward_mode() or torch._C._is_tracing()


def _check_destination(destination: torch.Tensor, sources: Tensors, traced: bool) -> None:
    refuse_self_overlap(destination)
    if traced:
        return  # The result is complete before any of it is written.
    if destination._is_zerotensor():
        raise RuntimeError("ZeroTensors are immutable: clone() this one to write to it")
    if destination.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed"
        )
    for source in sources:
        if source is not None:
            refuse_overlap(destination, source)


def _check_history_can_be_rewritten(target: torch.Tensor) -> None:
    """Raise what autograd would raise anyway, but before the kernel has written anything."""
    base = target._base
    if base is not None and _get_creation_meta(target) != CreationMeta.DEFAULT:
        raise RuntimeError(
            "This view is being modified inplace, but it was made in no_grad mode, by a custom "
            "Function, or by a function that returns multiple views. Use the out-of-place form."
        )
    if any(t is not None and t.is_leaf and t.requires_grad for t in (target, base)):
        what = "a leaf Variable" if base is None else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
