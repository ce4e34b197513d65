"""`Op`: what an operator must say about itself, and the cached path from a call to a launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..backends.plans import Launch, Scalars, Tensors
from . import derivatives, library
from .choice import BACKENDS
from .layout import dense_strides

Options = tuple[Any, ...]  # Integers, strings, dtypes or None: the arguments that shape a launch.


class Spec(NamedTuple):
    """A tensor that is yet to be allocated."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


def contiguous_spec(shape: Sequence[int], dtype: torch.dtype) -> Spec:
    """Describe a tensor whose last dimension is the fastest."""
    return Spec(shape, dense_strides(shape), dtype)


@dataclass(slots=True)
class Call:
    """Everything about one call except its tensors. Backward inherits the backend from here."""

    op: "Op"
    backend: str
    scalars: Scalars
    options: Options


@dataclass(slots=True)
class Saved:
    """What backward knows."""

    call: Call
    tensors: Tensors  # What `Op.keep` chose.
    inputs: Sequence[Any]  # (shape, dtype) of each input, or None for an absent one.
    needs: Sequence[bool]  # Which inputs want a gradient.

    def run(self, op: "Op", tensors: Tensors, options: Options) -> Tensors:
        """Call another op with this call's backend and scalars."""
        return library.apply(Call(op, self.call.backend, self.call.scalars, options), tensors)

    def gradient_dtypes(self) -> Options:
        """Return the dtype of each input's gradient, or None where none is wanted."""
        pairs = zip(self.inputs, self.needs, strict=True)
        return tuple(like[1] if needed else None for like, needed in pairs)


# Planning costs far more than launching, and a model repeats the same few layouts.
PLANS: dict[Any, tuple[Sequence[Spec | None], Launch | None]] = {}
_MOST_PLANS = 8192


class Op:
    """An operator with a fixed number of tensors in and out, any of which may be None.

    Every op defines `specs` and `bind`. A forward op also defines `backward`, by calling a backward
    op. A backward op defines `formula` instead, from which all higher derivatives follow.
    """

    differentiable = 1  # Outputs after this many are statistics for backward.
    batchable: Sequence[int] = ()  # Inputs that can all take one more leading dimension, for vmap.
    keeps_input = True  # Whether `keep` holds on to the inputs, which an in-place call destroys.

    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.registered = library.register(self)

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        """Check the inputs and describe the outputs. Sizes may be symbolic, under torch.compile."""
        raise NotImplementedError

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        """Plan the launch for tensors laid out like these, without holding on to them."""
        raise NotImplementedError

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        """Choose what to save for backward."""
        return tensors if self.keeps_input else outputs

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        """Compute the outputs from PyTorch ops, for autograd to differentiate."""
        raise NotImplementedError

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        """Return each input's gradient, given those of the differentiable outputs."""
        return derivatives.differentiate_formula(saved, grads)

    def tangents(self, saved: Saved, tangents: Tensors, outputs: Sequence[Any]) -> Tensors:
        """Return the outputs' forward-mode derivatives."""
        return derivatives.transpose_backward(saved, tangents, outputs)

    def batch(self, call: Call, tensors: Tensors, dims: Sequence[int | None], size: int) -> Tensors:
        """Run under vmap, and return outputs whose first dimension is the batch."""
        pairs = list(zip(tensors, dims, strict=True))
        if all(dim is None or k in self.batchable for k, dim in enumerate(dims)):
            whole = list(tensors)
            for k in self.batchable:
                t, dim = pairs[k]
                if t is not None:
                    whole[k] = t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
            return library.apply(call, whole)

        def sample(t: torch.Tensor, dim: int, i: int) -> torch.Tensor:
            # An empty batch runs one sample of zeros, to learn the outputs' shapes.
            return t.select(dim, i) if size else t.sum(dim, dtype=t.dtype)

        results = [
            library.apply(call, [t if dim is None else sample(t, dim, i) for t, dim in pairs])
            for i in range(size or 1)
        ]
        columns = zip(*results, strict=True)
        return [None if column[0] is None else torch.stack(column)[:size] for column in columns]

    def checked_specs(self, call: Call, tensors: Tensors, out: Any = None) -> Sequence[Spec | None]:
        """Return `specs`, after the checks that hold for every op."""
        present = [tensor for tensor in (*tensors, out) if tensor is not None]
        for tensor in present:
            if tensor.device != present[0].device:
                raise RuntimeError(
                    f"{self.name}: expected all tensors to be on the same device, but found "
                    f"{present[0].device} and {tensor.device}"
                )
        specs = self.specs(tensors, call.options)
        for dtype in [tensor.dtype for tensor in (*present, *specs) if tensor is not None]:
            if dtype not in BACKENDS["triton"].DTYPES:
                raise NotImplementedError(f"{self.name} is not implemented for dtype {dtype}")
            if dtype not in BACKENDS[call.backend].DTYPES:
                raise TypeError(
                    f"{self.name}: Metal has no 64-bit floats (float64), so it cannot take "
                    f"{dtype}. Convert to 32 bits, or use the triton backend."
                )
        if out is not None:
            self._check_fit(specs[0], out, in_place=out is tensors[0])
        return specs

    def _check_fit(self, result: Any, out: torch.Tensor, in_place: bool) -> None:
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(
                f"{self.name}: result type {result.dtype} can't be cast to the desired output "
                f"type {out.dtype}"
            )
        if in_place and tuple(result.shape) != out.shape:
            raise RuntimeError(
                f"{self.name}: output with shape {list(out.shape)} doesn't match the broadcast "
                f"shape {list(result.shape)}"
            )

    def run(
        self, call: Call, tensors: Tensors, out: torch.Tensor | None = None, statistics: bool = True
    ) -> Tensors:
        """Launch on real tensors. `out`, if given, takes the place of the first output.

        Without `statistics`, the outputs that only backward needs are left out.
        """
        tensors = [t if t is None or not t._is_zerotensor() else _stored_zero(t) for t in tensors]
        key = (self, call.backend, call.options, statistics, *map(_signature, (*tensors, out)))
        specs, launch = PLANS.get(key, ((), None))
        if launch is None:
            wanted = self.outputs if statistics else self.differentiable
            specs = [
                *self.checked_specs(call, tensors, out)[:wanted],
                *[None] * (self.outputs - wanted),
            ]
        device = tensors[0].device
        outputs = [
            spec and torch.empty_strided(spec[0], spec[1], dtype=spec[2], device=device)
            for spec in (specs if out is None else specs[1:])
        ]
        if out is not None:
            outputs.insert(0, out)
        if launch is None:
            launch = self.bind(call.backend, tensors, outputs, call.options)
            if len(PLANS) >= _MOST_PLANS:
                PLANS.clear()
            PLANS[key] = specs, launch
        launch((*tensors, *outputs), call.scalars)
        return outputs


def _signature(t: torch.Tensor | None) -> tuple[Any, ...] | None:
    """Everything about a tensor that a plan or a compiled kernel may rely on."""
    if t is None:
        return None
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.is_neg(), t.is_conj()


def _stored_zero(tensor: torch.Tensor) -> torch.Tensor:
    """Give one real element to a zero tensor without storage, such as `torch.sgn` sends back."""
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
