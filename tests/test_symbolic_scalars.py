"""Scalar arguments under torch.compile and torch.export: sizes, and NumPy's numbers."""

import numpy as np
import pytest
import torch
from op_table import TWINS, backend, close, exact, randn, value_and_gradients  # noqa: F401
from test_compile import compiled, fresh_compiler  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend

import op_by_op as kernels

# Each call takes a whole number `n` and a fraction `s`.
CALLS = {
    "clamp": lambda m, x, n, s: m.clamp(4 * x, -s, n),
    "clamp_": lambda m, x, n, s: m.clamp_(4 * x, max=n),
    "clamp_min": lambda m, x, n, s: m.clamp_min(x[:, 1:], s),
    "clamp_max": lambda m, x, n, s: m.clamp_max((4 * x.detach()).long(), n) * x,
    "leaky_relu": lambda m, x, n, s: m.leaky_relu(x, s) + m.leaky_relu(x * 1, n, inplace=True),
    "elu": lambda m, x, n, s: m.elu(x, s),
    "celu": lambda m, x, n, s: m.celu(x, n),
    "hardshrink": lambda m, x, n, s: m.hardshrink(x, s),
    "softshrink": lambda m, x, n, s: m.softshrink(x, s),
    "huber_loss": lambda m, x, n, s: m.huber_loss(x, x * x, delta=s),
    "rms_norm": lambda m, x, n, s: m.rms_norm(x, x.shape[1:], eps=s),
    "layer_norm": lambda m, x, n, s: m.layer_norm(x, x.shape[1:], eps=s),
    "cross_entropy": lambda m, x, n, s: m.cross_entropy(
        x, torch.arange(x.shape[0], device=x.device), ignore_index=n - 1, label_smoothing=s
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)


class FromSizes(torch.nn.Module):
    def __init__(self, m, call):
        super().__init__()
        self.call = lambda *args: call(m, *args)

    def forward(self, x):
        return self.call(x, x.shape[0], 1 / x.shape[0])


def assert_right_for_every_size(function, call):
    for rows in (3, 5, 7):
        inputs = [randn(rows, 8).requires_grad_()]
        wanted = value_and_gradients(FromSizes(TWINS, call), exact(inputs))
        close(value_and_gradients(function, inputs), wanted, 1e-4)


@each_call
def test_scalars_from_sizes_share_one_graph(name):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(FromSizes(kernels, CALLS[name]), counter, dynamic=True)
    assert_right_for_every_size(function, CALLS[name])
    assert counter.frame_count == 1


@each_call
def test_scalars_from_sizes_are_exported(name):
    rows = {"x": {0: torch.export.Dim("rows", max=8)}}
    model = FromSizes(kernels, CALLS[name])
    program = torch.export.export(model, (randn(4, 8),), dynamic_shapes=rows)
    assert_right_for_every_size(program.module(), CALLS[name])


@pytest.mark.usefixtures("backend")
def test_inductor_passes_each_size_on():
    def call(*args):
        return sum(one(*args).sum() for one in CALLS.values()) / 100

    function = compiled(FromSizes(kernels, call), "inductor", dynamic=True)
    assert_right_for_every_size(function, call)


def test_a_bad_value_from_a_size_is_refused_when_it_is_known():
    function = compiled(lambda x: kernels.huber_loss(x, -x, delta=4 - x.shape[0]), dynamic=True)
    function(randn(3))
    with pytest.raises(RuntimeError, match="non-positive"):
        function(randn(5))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", ["clamp", "leaky_relu", "huber_loss", "layer_norm"])
def test_numpy_scalars_are_numbers(name):
    function, x = compiled(lambda *args: CALLS[name](kernels, *args)), randn(3, 4)
    for n, s in [(2, 0.25), (3, 0.5)]:
        wanted = CALLS[name](TWINS, exact(x), n, s)
        close(function(x, np.int64(n), np.float64(s)), wanted)
        close(CALLS[name](kernels, x, np.int64(n), np.float32(s)), wanted)
