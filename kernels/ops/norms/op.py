"""rms_norm and layer_norm."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch._prims_common import suggest_memory_format

from ...backends.plans import Launch, Scalars, Tensors, widened
from ...runtime import launches, layout
from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, number
from ...runtime.calls import invoke
from ...runtime.op import Op, Options, Saved, Spec, contiguous_spec
from ...runtime.public import public
from ...runtime.sources import Sources

_sources = Sources(__package__)
_SIZES = (int, torch.SymInt, torch.Tensor, Integral)  # A size is a tensor under torch.jit.trace.


class NormBackward(Op):
    """(input, weight, grad, *statistics) -> gradients of the input, the weight and the bias.

    Options: how many dimensions are normalized, the dtype to compute in, each gradient's dtype.
    """

    differentiable = 3

    def __init__(self, name: str, statistics: int) -> None:
        super().__init__(name, 3 + statistics, 3)
        self.function = _sources.row_function(
            name, (float,), summarize=f"{name}_summarize", merge="add", finish=f"{name}_finish"
        )

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec | None]:
        shape, (dims, _, of_input, *of_parameters) = tensors[0].shape, options
        first = of_input and Spec(shape, layout.output_strides(shape, tensors[:1]), of_input)
        return [
            first,
            *[dtype and contiguous_spec(shape[-dims:], dtype) for dtype in of_parameters],
        ]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        shape, (dims, dtype, *_) = tensors[0].shape, options
        inputs = [layout.describe(tensor, shape, absent=1.0) for tensor in tensors]
        roles = zip(outputs, ("value", "column_sum", "column_sum"), strict=True)
        results = [layout.describe(tensor, shape, role=role) for tensor, role in roles]
        along = range(len(shape) - dims, len(shape))
        return launches.rows(backend, self.function, shape, along, inputs, results, dtype)

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        # The saved statistics depend on x, so they are worked out again where autograd sees it.
        (x, weight, grad, *_), along = tensors, tuple(range(-options[0], 0))
        scaled = grad if weight is None else grad * weight
        if self.name.startswith("layer"):
            x, scaled = x - x.mean(along, keepdim=True), scaled - scaled.mean(along, keepdim=True)
        rstd = (x.square().mean(along, keepdim=True) + scalars[0]).rsqrt()
        unit, row = x * rstd, x.shape[along[0] :]
        grad_x = rstd * (scaled - unit * (scaled * unit).mean(along, keepdim=True))
        return grad_x, (grad * unit).sum_to_size(row), grad.sum_to_size(row)


class Norm(Op):
    """(input, weight, bias) -> (result, *statistics).

    Options: how many dimensions are normalized, the dtype to compute in, the result's dtype.
    """

    batchable = (0,)

    def __init__(self, name: str, merge: str, statistics: int) -> None:
        super().__init__(name, 3, 1 + statistics)
        self.backward_op = NormBackward(f"{name}_backward", statistics)
        stages = {stage: f"{name}_{stage}" for stage in ("summarize", "conclude", "finish")}
        self.function = _sources.row_function(name, (float,), merge=merge, **stages)

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        input, (dims, wide, dtype) = tensors[0], options
        result = contiguous_spec(input.shape, dtype)
        # Of PyTorch's two norms, only rms_norm keeps channels_last.
        if self.name == "rms_norm" and suggest_memory_format(input) != torch.contiguous_format:
            result = Spec(input.shape, layout.output_strides(input.shape, [input]), dtype)
        statistic = contiguous_spec((*input.shape[:-dims], *[1] * dims), wide)
        return [result, *[statistic] * (self.outputs - 1)]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        shape, (dims, dtype, _) = tensors[0].shape, options
        inputs = [layout.describe(t, shape, absent=k == 1) for k, t in enumerate(tensors)]
        results = [layout.describe(outputs[0], shape)]
        results += [layout.describe(tensor, shape, role="statistic") for tensor in outputs[1:]]
        along = range(len(shape) - dims, len(shape))
        return launches.rows(backend, self.function, shape, along, inputs, results, dtype)

    def keep(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return *tensors[:2], *outputs[1:]

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        input, weight, *statistics = saved.tensors
        options = (*saved.call.options[:2], *saved.gradient_dtypes())
        return saved.run(self.backward_op, (input, weight, *grads, *statistics), options)


_RMS_NORM, _LAYER_NORM = Norm("rms_norm", "add", 1), Norm("layer_norm", "layer_norm_merge", 3)


def _normalize(op: Norm, tensors: Tensors, shape: Sequence[int], eps: float | None) -> torch.Tensor:
    input, dtype = tensors[0], dtype_of(op.name, tensors[0], FLOATS)
    if not isinstance(shape, Sequence) or not all(isinstance(n, _SIZES) for n in shape):
        raise TypeError(f"{op.name}: normalized_shape must be a sequence of ints, not {shape!r}")
    shape, wide = tuple(shape), widened(dtype)
    if not shape:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional")
    for name, parameter in zip(("weight", "bias"), tensors[1:], strict=True):
        if parameter is None:
            continue
        if dtype_of(op.name, parameter, FLOATS) == torch.float64:
            wide = torch.float64
        if parameter.shape != shape:
            raise RuntimeError(
                f"Expected {name} to be of same shape as normalized_shape, but got {name} of shape "
                f"{list(parameter.shape)} and normalized_shape = {list(shape)}"
            )
    if input.shape[-len(shape) :] != shape:
        too_few = op is _RMS_NORM and input.dim() < len(shape)
        raise (ValueError if too_few else RuntimeError)(
            f"Given normalized_shape={list(shape)}, expected input with at least {len(shape)} "
            f"dimensions that end in that shape, but got input of size {list(input.shape)}"
        )
    eps = torch.finfo(widened(dtype)).eps if eps is None else number(op.name, "eps", eps)
    result = torch.float32 if autocasts_to_float32(op.name, input) else dtype
    return invoke(op, tensors, (eps,), (len(shape), wide, result))


@public
def rms_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    """Divide by the root mean square over the last dimensions, then multiply by `weight`.

    By default `eps` is the machine epsilon of float32, or of float64 for a float64 input.
    """
    return _normalize(_RMS_NORM, (input, weight, None), normalized_shape, eps)


@public
def layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Bring the last dimensions to mean 0 and variance 1, then apply `weight` and `bias`."""
    eps = number("layer_norm", "eps", eps)
    return _normalize(_LAYER_NORM, (input, weight, bias), normalized_shape, eps)
