"""One table of calls for the contract tests, and the fixtures and helpers that they share."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import op_by_op as kernels
from op_by_op import ops

BACKENDS = kernels.available_backends()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Run the test once on each backend."""
    with kernels.backend(request.param):
        yield request.param


def _layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    dims = tuple(range(-len(shape), 0))
    x = x - x.mean(dims, keepdim=True)
    x = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _huber_loss(input, target, reduction="mean", delta=1.0, weight=None):
    return F.huber_loss(input, target, reduction=reduction, delta=delta, weight=weight)


_homes = (F, torch, torch.Tensor)


def pytorch_clamp(input, min=None, max=None, **options):
    """In 2.11, backward fails for bounds that broadcast the input, so do that beforehand."""
    if torch.is_tensor(min) and torch.is_tensor(max) and (min.requires_grad or max.requires_grad):
        input = torch.broadcast_tensors(input, min, max)[0]
    return torch.clamp(input, min, max, **options)


_twins = {
    name: getattr(home, name)
    for home in _homes[::-1]
    for name in ops.__all__
    if hasattr(home, name)
}
_twins |= {"swiglu": lambda gate, up: F.silu(gate) * up, "huber_loss": _huber_loss}
TWINS = SimpleNamespace(**_twins | {"clamp": pytorch_clamp})
# PyTorch has no second derivative of hardsigmoid, and its third of layer_norm is wrong.
_twins |= {
    "hardsigmoid": lambda x, inplace=False: (x / 6 + 0.5).clamp(0, 1),
    "layer_norm": _layer_norm,
}
SMOOTH_TWINS = SimpleNamespace(**_twins)


class Case(NamedTuple):
    """`call(m, *tensors)` takes its op from `m`. Every tensor is real and differentiable."""

    name: str
    call: Callable
    shapes: tuple = ((3, 4),)

    @property
    def ours(self):
        return partial(self.call, kernels)

    @property
    def twin(self):
        return partial(self.call, SMOOTH_TWINS)

    def inputs(self, seed=0, dtype=torch.float32, grad=False):
        tensors = [
            randn(*shape, seed=10 * seed + k, dtype=dtype) for k, shape in enumerate(self.shapes)
        ]
        return [tensor.requires_grad_(grad) for tensor in tensors]


def randn(*shape, seed=0, dtype=torch.float32):
    values = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(kernels.device(), dtype)


def labels(x):
    """Class indices for the logits `x`, among them 0, which some cases ignore."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.int64, device=x.device)
    rows = x.select(1, 0)
    return (torch.arange(rows.numel(), device=x.device) % x.shape[1]).view(rows.shape)


def class_weights(x):
    return 1 + torch.arange(x.shape[1], dtype=x.dtype, device=x.device)


def _complex(op, x):
    return torch.view_as_real(op(torch.complex(x[0], x[1])))


def _through_view(m, x):
    y = x * 1
    m.hardswish(y[1:, ::2], inplace=True)
    return y


PAIR, NORM = ((3, 4), (3, 4)), ((3, 4), (4,))
CASES = [
    Case("relu", lambda m, x: m.relu(x)),
    Case("relu_", lambda m, x: m.relu(x * 1, inplace=True)),
    Case("leaky_relu", lambda m, x: m.leaky_relu(x, 0.2)),
    Case("leaky_relu_", lambda m, x: m.leaky_relu(x * 1, 0.2, inplace=True)),
    Case("copy_", lambda m, x, y: m.copy_(x * 1, y), NORM),
    Case("contiguous", lambda m, x: m.contiguous(x.t())),
    Case("clamp_mask", lambda m, x: m.clamp(x, -1.0, 0.7)),
    Case("clamp_mask_transposed", lambda m, x: m.clamp_min(x.t(), 0.3)),
    Case("clamp_mask_", lambda m, x: m.clamp_(x * 1, -1.0, 0.7)),
    Case("clamp_sliced", lambda m, x: m.clamp_max(x[:, 1:], 0.3)),
    Case("clamp_tensors", lambda m, x, a, b: m.clamp(x, a - 1, b + 1), (*NORM, (3, 1))),
    Case("clamp_min_tensor_", lambda m, x, a: m.clamp_min_(x * 1, a), NORM),
    Case("clamp_max_tensor", lambda m, x, b: m.clamp_max(x, b), ((3, 4), ())),
    Case("hardshrink", lambda m, x: m.hardshrink(x, 0.8)),
    Case("softshrink", lambda m, x: m.softshrink(x, 0.8)),
    Case("hardsigmoid", lambda m, x: m.hardsigmoid(x)),
    Case("hardswish", lambda m, x: m.hardswish(x)),
    Case("hardswish_view_", _through_view),
    Case("elu", lambda m, x: m.elu(x, 1.5)),
    Case("celu_", lambda m, x: m.celu(x * 1, 0.5, inplace=True)),
    Case("selu", lambda m, x: m.selu(x)),
    Case("sgn", lambda m, x: m.sgn(x) * x),
    Case("sgn_complex", lambda m, x: _complex(m.sgn, x), ((2, 3),)),
    Case("sgn_complex_", lambda m, x: _complex(m.sgn_, x), ((2, 3),)),
    Case("glu", lambda m, x: m.glu(x, 0), ((4, 3),)),
    Case("gelu", lambda m, x: m.gelu(x)),
    Case("gelu_tanh", lambda m, x: m.gelu(x, approximate="tanh")),
    Case("silu", lambda m, x: m.silu(x)),
    Case("swiglu", lambda m, x, y: m.swiglu(x, y), NORM),
    Case("huber_mean", lambda m, x, y: m.huber_loss(x, y, delta=2.0), PAIR),
    Case("huber_none", lambda m, x, y: m.huber_loss(x, y, "none"), PAIR),
    Case("huber_weighted", lambda m, x, y, w: m.huber_loss(x, y, "sum", 2.0, w), ((5,),) * 3),
    Case("softmax", lambda m, x: m.softmax(x, 0)),
    Case("log_softmax", lambda m, x: m.log_softmax(x, -1)),
    Case("rms_norm", lambda m, x, w: m.rms_norm(x, (4,), w, 1e-5), NORM),
    Case("layer_norm", lambda m, x, w, b: m.layer_norm(x, (4,), w, b), (*NORM, (4,))),
    Case("layer_norm_bare", lambda m, x: m.layer_norm(x, (2, 3)), ((2, 2, 3),)),
    Case("cross_entropy", lambda m, x: m.cross_entropy(x, labels(x))),
    Case(
        "cross_entropy_one_row",
        lambda m, x: m.cross_entropy(x, labels(x), reduction="sum"),
        ((4,),),
    ),
    Case(
        "cross_entropy_weighted",
        lambda m, x: m.cross_entropy(
            x, labels(x), class_weights(x), ignore_index=0, reduction="none", label_smoothing=0.1
        ),
        ((2, 3, 2),),
    ),
    Case(
        "cross_entropy_probabilities",
        lambda m, x, p, w: m.cross_entropy(x, p.sigmoid(), w.sigmoid()),
        ((2, 3), (2, 3), (3,)),
    ),
]
CASE = {case.name: case for case in CASES}
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def cases(*names):
    return pytest.mark.parametrize("case", [CASE[name] for name in names], ids=names)


FAMILIES = (
    *("relu_", "clamp_mask", "clamp_tensors", "celu_", "sgn_complex", "glu", "swiglu"),
    *("huber_mean", "softmax", "layer_norm", "cross_entropy"),
)
# The rules for transforms sit above the backends, and a Triton launch is slow to interpret or to
# compile. So the costly tests take every case on the last backend, and one a family on the other.
_PAIRS = [(b, c) for b in BACKENDS for c in CASES if b == BACKENDS[-1] or c.name in FAMILIES]
every_rule = pytest.mark.parametrize(
    ("backend", "case"), _PAIRS, indirect=["backend"], ids=[f"{b}-{c.name}" for b, c in _PAIRS]
)


def exact(tree):
    """Move tensors to the CPU in double precision, where the oracle runs."""

    def widen(t):
        if not isinstance(t, torch.Tensor):
            return t
        wide = (
            torch.complex128
            if t.is_complex()
            else torch.float64
            if t.is_floating_point()
            else t.dtype
        )
        return t.detach().cpu().to(wide, copy=True).requires_grad_(t.requires_grad)

    return tree_map(widen, tree)


def close(actual, expected, tolerance=2e-5):
    """Compare float32 results of order 1 with the oracle's."""
    torch.testing.assert_close(
        exact(actual), exact(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def weighed(y):
    """A scalar that depends on each element differently, and not linearly."""
    weights = torch.arange(1, y.numel() + 1, dtype=y.dtype, device=y.device).cos().view(y.shape)
    return (weights * (y + y * y / 8)).sum()


def value_and_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(weighed(y), inputs, materialize_grads=True)


class Recorder(TorchDispatchMode):
    """Lists each (operator, arguments) that reaches the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **(kwargs or {}))
