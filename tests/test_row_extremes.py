"""Rows at the ends of the floats: squares that overflow, infinite targets, and no classes."""

import math

import pytest
import torch
import torch.nn.functional as F
from op_table import backend, close, exact, randn  # noqa: F401

import op_by_op as kernels
from op_by_op.runtime.choice import supported_dtypes

pytestmark = pytest.mark.usefixtures("backend")
norms = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
# Many short rows, rows that fit, rows that loop, and rows that are split.
REGIMES = [(70, 6), (3, 700), (3, 17_000), (1, 40_000)]


@norms
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 3e19), (torch.bfloat16, 3e19), (torch.float32, 3e38), (torch.float64, 1e308)],
)
def test_a_row_whose_squares_overflow(name, dtype, size):
    if dtype not in supported_dtypes():
        pytest.skip("Metal has no float64")
    x = torch.tensor([size, -size], dtype=dtype, device=kernels.device())
    assert getattr(kernels, name)(x, (2,)).tolist() == pytest.approx([1, -1], rel=1e-6)


@norms
@pytest.mark.parametrize("shape", REGIMES, ids=str)
def test_huge_rows_beside_ordinary_ones_and_their_gradients(name, shape):
    sizes = torch.tensor([1e30, 1.0, 2e19]).repeat(shape[0])[: shape[0], None].to(kernels.device())
    inputs = [((randn(*shape) + 1) * sizes).requires_grad_(), randn(shape[1]).requires_grad_()]
    dy = randn(*shape, seed=1)

    def run(norm, x, weight, dy, sizes):
        y = norm(x, shape[1:], weight, eps=1e-5)
        dx, dweight = torch.autograd.grad(y, (x, weight), dy)
        return y, dx * sizes, dweight / shape[0]

    wanted = run(getattr(F, name), *exact([*inputs, dy, sizes]))
    close(run(getattr(kernels, name), *inputs, dy, sizes), wanted)


@norms
def test_forward_mode_through_a_huge_row(name):
    x, direction = 1e25 * randn(2, 8), 1e25 * randn(2, 8, seed=1)

    def tangent(norm, x, direction):
        return torch.func.jvp(lambda x: norm(x, (8,), eps=1e-5), (x,), (direction,))[1]

    wanted = tangent(getattr(F, name), *exact([x, direction]))
    close(tangent(getattr(kernels, name), x, direction), wanted)


@pytest.mark.parametrize("length", [4, 17_000])
def test_layer_norm_of_a_constant_row_whose_sum_overflows(length):
    x = torch.full((2, length), 2.0**127, device=kernels.device(), requires_grad=True)
    y, dy = kernels.layer_norm(x, (length,), eps=0.25), randn(2, length)
    assert not y.any()
    close(torch.autograd.grad(y, x, dy)[0], 2 * (dy - dy.mean(1, keepdim=True)))


@norms
@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_row_that_is_not_finite_is_as_in_pytorch(name, special):
    x = randn(3, 5)
    x[1, 2] = special
    close(getattr(kernels, name)(x, (5,), eps=1e-5), getattr(F, name)(exact(x), (5,), eps=1e-5))


@pytest.mark.parametrize("shape", [(2, 0), (0,), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_probabilities_of_no_classes(shape, reduction):
    def run(loss, *inputs):
        result = loss(*inputs, reduction=reduction, label_smoothing=0.1)
        return result, torch.autograd.grad(result.sum(), inputs)

    inputs = [randn(*size).requires_grad_() for size in (shape, shape, (0,))]
    close(run(kernels.cross_entropy, *inputs), run(F.cross_entropy, *exact(inputs)))


@pytest.mark.parametrize("shape", [(8, 5), (8, 700), (8, 9000)], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_infinite_target_probability(shape, smoothing):
    x, target = randn(*shape).cpu(), randn(*shape, seed=1).softmax(1).cpu()
    x[:, 1], x[2:4, 1], x[4, 3] = 12, 200, -math.inf
    # On the likeliest class and on another, where the likeliest has a probability of 1 and not.
    target[[0, 1, 2, 3, 4], [1, 3, 1, 3, 3]] = math.inf
    target[5, 0], target[6, 0], target[6, 4] = -math.inf, -math.inf, math.inf

    def run(loss, x, target):
        result = loss(x.requires_grad_(), target, reduction="none", label_smoothing=smoothing)
        return result, torch.autograd.grad(result, x, torch.ones_like(result))

    wanted = run(F.cross_entropy, x.clone(), target)
    close(run(kernels.cross_entropy, x.to(kernels.device()), target.to(kernels.device())), wanted)
