"""rms_norm and layer_norm: their checks and derivatives."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import FLOATS, autocasts_to_float32, dtype_of, number, widened
from ...runtime.op import op
from ...runtime.private import suggest_memory_format
from ...runtime.public import public
from ...runtime.saved import Saved
from ...runtime.sharding import broadcasting
from ...runtime.strides import Tensors, empty_contiguous, empty_result
from . import launches

_SEQUENCES = (tuple, list, Sequence)  # The abstract class is slow to test for, so it comes last.
_SIZES = (int, torch.SymInt, Tensor, Integral)  # A size is a tensor under torch.jit.trace.


@op(auxiliary=1, batched=["x"])
def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    centre: bool,
    compute_dtype: torch.dtype,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Normalize the last `dims` dimensions, and return each row's statistics too."""
    # Of PyTorch's two norms, only rms_norm keeps channels_last.
    if centre or x.dim() < 4 or suggest_memory_format(x) == torch.contiguous_format:
        y = empty_contiguous(x, dtype)
    else:
        y = empty_result(x.shape, [x], dtype)
    return y, x.new_empty((*x.shape[:-dims], 3 if centre else 1), dtype=compute_dtype)


norm_forward.triton(launches.triton_forward)
norm_forward.metal(launches.metal_forward)
norm_forward.definition.replayable = True
norm_forward.definition.sharding = lambda *args: broadcasting(args[:3], whole=range(-args[3], 0))


@norm_forward.save
def _(out: Tensors, x: Tensor, weight: Tensor | None, *args: Any) -> dict[str, Any]:
    return {"x": x, "weight": weight, "stats": out[1]}


@norm_forward.backward
def _(saved: Saved, dy: Tensor) -> Tensors:
    wanted = [saved.needs_grad.get(name) for name in ("x", "weight", "bias")]
    options = saved.dims, saved.eps, saved.centre
    return norm_backward(saved.x, saved.weight, dy, saved.stats, *options, *wanted)


@op
def norm_backward(
    x: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    stats: Tensor,
    dims: int,
    eps: float,
    centre: bool,
    dx_dtype: torch.dtype | None,
    dweight_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of x, the weight and the bias, each only if it is given a dtype."""
    return (
        empty_result(x.shape, [x], dx_dtype) if dx_dtype else None,
        x.new_empty(x.shape[-dims:], dtype=dweight_dtype) if dweight_dtype else None,
        x.new_empty(x.shape[-dims:], dtype=dbias_dtype) if dbias_dtype else None,
    )


norm_backward.triton(launches.triton_backward)
norm_backward.metal(launches.metal_backward)
norm_backward.definition.replayable = True


@norm_backward.formula
def _(
    x: Tensor, weight: Any, dy: Tensor, stats: Tensor, dims: int, eps: float, centre: bool, *_: Any
) -> Tensors:
    # The saved statistics depend on x, so they are worked out again where autograd sees it.
    along, row = tuple(range(-dims, 0)), x.shape[-dims:]
    h = dy if weight is None else dy * weight
    if centre:
        x, h = x - x.mean(along, keepdim=True), h - h.mean(along, keepdim=True)
    # The row is scaled down first, so that its squares cannot overflow.
    size = (x.detach().abs() / math.prod(row)).sum(along, keepdim=True).clamp(min=1)
    x = x / size
    rstd = (x.square().mean(along, keepdim=True) + eps / size / size).rsqrt()
    x_hat, rstd = x * rstd, rstd / size
    dx = rstd * (h - x_hat * (h * x_hat).mean(along, keepdim=True))
    return dx, (dy * x_hat).sum_to_size(row), dy.sum_to_size(row)


def _normalize(
    name: str, tensors: Tensors, shape: Sequence[int], eps: float | None, centre: bool
) -> Tensor:
    input, dtype = tensors[0], dtype_of(name, tensors[0], FLOATS)
    if not isinstance(shape, _SEQUENCES) or not all(isinstance(n, _SIZES) for n in shape):
        raise TypeError(f"{name}: normalized_shape must be a sequence of ints, not {shape!r}")
    shape, wide = tuple(shape), widened(dtype)
    if not shape:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional")
    for role, parameter in zip(("weight", "bias"), tensors[1:], strict=True):
        if parameter is None:
            continue
        if dtype_of(name, parameter, FLOATS) == torch.float64:
            wide = torch.float64
        if parameter.shape != shape:
            raise RuntimeError(
                f"Expected {role} to be of same shape as normalized_shape, but got {role} of shape "
                f"{list(parameter.shape)} and normalized_shape = {list(shape)}"
            )
    if tuple(input.shape)[-len(shape) :] != shape:
        too_few = not centre and input.dim() < len(shape)
        raise (ValueError if too_few else RuntimeError)(
            f"Given normalized_shape={list(shape)}, expected input with at least {len(shape)} "
            f"dimensions that end in that shape, but got input of size {list(input.shape)}"
        )
    eps = torch.finfo(widened(dtype)).eps if eps is None else number(name, "eps", eps)
    result = torch.float32 if autocasts_to_float32(name, input) else dtype
    return norm_forward(*tensors, len(shape), eps, centre, wide, result)[0]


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
    return _normalize("rms_norm", (input, weight, None), normalized_shape, eps, centre=False)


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
    return _normalize("layer_norm", (input, weight, bias), normalized_shape, eps, centre=True)
