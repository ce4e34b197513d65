"""glu. The halves are views, so nothing is split off or joined in memory."""

from collections.abc import Sequence

import torch

from ...backends.plans import Launch, Scalars, Tensors
from ...runtime import launches, layout
from ...runtime.arguments import FLOATS, dtype_of, from_the_end
from ...runtime.calls import invoke
from ...runtime.op import Op, Options, Saved, Spec
from ...runtime.public import public
from ...runtime.sources import Sources

_sources = Sources(__package__)


def halves(tensor: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
    return tensor.tensor_split(2, dim)


class Glu(Op):
    """input -> a * sigmoid(b). Option: the dimension."""

    batchable = (0,)

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        (input,), (dim,) = tensors, options
        shape = list(input.shape)
        shape[dim] //= 2
        strides = layout.dense_strides(shape, layout.stride_order(shape, [input.stride()]))
        return [Spec(shape, strides, input.dtype)]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        (input,), (dim,) = tensors, options
        function = _sources.function("glu")
        launch = launches.elementwise(backend, function, halves(input, dim), outputs, input.dtype)
        return lambda tensors, scalars: launch((*halves(tensors[0], dim), tensors[1]), scalars)

    def backward(self, saved: Saved, grads: Tensors) -> Tensors:
        return saved.run(_BACKWARD, (*grads, *saved.tensors), saved.call.options)


class GluBackward(Op):
    """(grad, input) -> the input's gradient, whose halves are the two outputs of one launch."""

    batchable = (0, 1)

    def specs(self, tensors: Tensors, options: Options) -> Sequence[Spec]:
        input = tensors[1]
        return [Spec(input.shape, layout.output_strides(input.shape, [input]), input.dtype)]

    def bind(self, backend: str, tensors: Tensors, outputs: Tensors, options: Options) -> Launch:
        def operands(grad: torch.Tensor, input: torch.Tensor, result: torch.Tensor) -> Tensors:
            return grad, *halves(input, options[0]), *halves(result, options[0])

        views, function = operands(*tensors, *outputs), _sources.function("glu_backward")
        launch = launches.elementwise(backend, function, views[:3], views[3:], outputs[0].dtype)
        return lambda tensors, scalars: launch(operands(*tensors), scalars)

    def formula(self, tensors: Tensors, scalars: Scalars, options: Options) -> Tensors:
        grad, (a, b) = tensors[0], halves(tensors[1], options[0])
        gate = b.sigmoid()
        return [torch.cat([grad * gate, grad * a * gate * (-b).sigmoid()], options[0])]


_FORWARD, _BACKWARD = Glu("glu", 1, 1), GluBackward("glu_backward", 2, 1)


@public
def glu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Split `input` along `dim` into halves a and b, and return `a * sigmoid(b)`."""
    dtype_of("glu", input, FLOATS)
    if input.dim() == 0:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    dim = from_the_end("glu", dim, input.dim())
    if input.shape[dim] % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim + input.dim()} is size "
            f"{input.shape[dim]}"
        )
    return invoke(_FORWARD, (input,), options=(dim,))
