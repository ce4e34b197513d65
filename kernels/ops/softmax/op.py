"""softmax and log_softmax."""

import warnings
from collections.abc import Sequence

import torch

from ...backends.plans import Function, Launch, Scalars, Tensors
from ...runtime import launches, layout
from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, from_the_end, unsupported
from ...runtime.calls import invoke
from ...runtime.op import Op, Options, Saved, Spec
from ...runtime.public import public
from ...runtime.sources import Sources

sources = Sources(__package__)


class AlongOneDimension(Op):
    """inputs -> one contiguous output. Options: the dimension, the common dtype, the output's."""

    def __init__(self, function: Function, inputs: int) -> None:
        super().__init__(function.name, inputs, 1)
        self.function, self.batchable = function, range(inputs)

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        return [Spec(tensors[0].shape, layout.dense_strides(tensors[0].shape), options[2])]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        shape, (dim, dtype, _) = tensors[0].shape, options
        operands = [layout.describe(tensor, shape) for tensor in (*tensors, *outputs)]
        along = [dim + len(shape)]
        return launches.rows(
            backend, self.function, shape, along, operands[:-1], operands[-1:], dtype
        )


class SoftmaxBackward(AlongOneDimension):
    """(result, grad) -> the input's gradient."""

    def __init__(self, name: str) -> None:
        summarize, finish = f"{name}_summarize", f"{name}_finish"
        super().__init__(
            sources.row_function(name, summarize=summarize, merge="add", finish=finish), 2
        )

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        (y, grad), dim = tensors, options[0]
        if self.name.startswith("log"):
            return [grad - y.exp() * grad.sum(dim, keepdim=True)]
        return [y * (grad - (grad * y).sum(dim, keepdim=True))]


class Softmax(AlongOneDimension):
    """Both forms gather the same statistics, and differ in how they finish."""

    keeps_input = False

    def __init__(self, name: str) -> None:
        function = sources.row_function(
            name, summarize="softmax_summarize", merge="softmax_merge", finish=f"{name}_finish"
        )
        super().__init__(function, 1)
        self.backward_op = SoftmaxBackward(f"{name}_backward")

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        options = (*saved.call.options[:2], saved.inputs[0][1])
        return saved.run(self.backward_op, (*saved.tensors, *grads), options)


_SOFTMAX, _LOG_SOFTMAX = Softmax("softmax"), Softmax("log_softmax")


def _normalise(
    op: Softmax, input: torch.Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None
) -> torch.Tensor:
    if dtype_of(op.name, input).is_complex:
        raise unsupported(op.name, input.dtype, FLOATS)
    if dtype is None:
        dtype = torch.float32 if autocasts_to_float32(f"{op.name}.int", input) else input.dtype
    if dtype not in FLOATS:
        raise unsupported(op.name, dtype, FLOATS)
    if dim is None:
        message = f"Implicit dimension choice for {op.name} has been deprecated: pass dim"
        warnings.warn(message, stacklevel=stacklevel + 1)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    options = (from_the_end(op.name, dim, input.dim()), dtype, dtype)
    if input.dim() == 0:
        return invoke(op, (input[None],), options=options)[0]
    return invoke(op, (input,), options=options)


@public
def softmax(
    input: torch.Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return exp(input), scaled to sum to 1 along `dim`. `dtype` converts the input first.

    An entry of -inf gets probability 0. A row of nothing else is NaN, as in PyTorch.
    """
    return _normalise(_SOFTMAX, input, dim, _stacklevel, dtype)


@public
def log_softmax(
    input: torch.Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return the logarithm of `softmax`, which stays finite where the probability underflows."""
    return _normalise(_LOG_SOFTMAX, input, dim, _stacklevel, dtype)
