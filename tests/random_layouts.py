"""Random layouts, and the comparison with PyTorch that the tests of layouts share."""

import math

import pytest
import torch
from op_table import TWINS, close, exact, randn, thorough

import op_by_op as kernels

GUARD = 77


def seeds(count):
    """Triton's interpreter gets `count` seeds. Metal and a GPU get four times as many."""
    names = kernels.available_backends()
    pairs = [(name, seed) for name in names for seed in range(count * (4 if thorough(name) else 1))]
    return pytest.mark.parametrize(("backend", "seed"), pairs, indirect=["backend"])


def random_shape(rng, least_rank=0):
    shape = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(rng.randint(least_rank, 5))]
    if shape and math.prod(shape) < 60:
        shape[rng.randrange(len(shape))] = rng.choice([16, 33, 70])
    return shape


def scattered(rng, shape, dtype=torch.float32, repeats=True):
    """Return random values in a permuted, sliced, offset view of a buffer full of guard values."""
    stored = [1 if repeats and rng.random() < 0.15 else size for size in shape]
    strides, step, gaps = [0] * len(shape), 1, rng.choice([0, 0.4])
    order = rng.sample(range(len(shape)), len(shape))
    for dim in order if rng.random() < 0.7 else reversed(range(len(shape))):
        strides[dim] = step = step * (2 if rng.random() < gaps else 1)
        step = step * stored[dim] + (rng.random() < gaps)
    offset = rng.choice([16, 17, 19])
    buffer = torch.full((offset + step + 16,), GUARD, dtype=dtype, device=kernels.device())
    view = buffer.as_strided(stored, strides, offset)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    view.copy_(2 * torch.randn(stored, dtype=dtype, generator=generator))
    if rng.random() < 0.2:
        view = torch._neg_view(view)
    return (view.conj() if rng.random() < 0.5 else view).expand(shape)


def broadcastable(rng, shape):
    return [1 if rng.random() < 0.3 else size for size in shape[rng.randint(0, len(shape)) // 2 :]]


def memory(tensor):
    """Return the whole buffer behind `tensor`."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def agree(call, inputs, rng, tolerance=2e-5, same_strides=True, dense_gradient=False):
    """Compare values, strides and gradients with PyTorch's, and see the inputs unchanged."""
    inputs = [x.detach().requires_grad_(x.dtype != torch.int64) for x in inputs]
    before, wide = [memory(x).clone() for x in inputs], exact(inputs)
    y, expected = call(kernels, *inputs), call(TWINS, *wide)
    close(y, expected, tolerance)
    if same_strides and not any(x.is_neg() or x.is_conj() for x in inputs):  # PyTorch copies those.
        assert strides(y) == strides(call(TWINS, *[x.detach() for x in inputs]))
    incoming = randn(*y.shape, seed=1) if dense_gradient else scattered(rng, y.shape, y.dtype)
    close(
        torch.autograd.grad(y, [x for x in inputs if x.requires_grad], incoming),
        torch.autograd.grad(expected, [x for x in wide if x.requires_grad], exact(incoming)),
        tolerance,
    )
    torch.testing.assert_close([memory(x) for x in inputs], before, rtol=0, atol=0, equal_nan=True)


def row_inputs(row, x, rng):
    """Return `x` and the other operands of a family's `Rowwise`."""
    inputs = [x]
    last_dimensions = x.shape[rng.randint(1, x.dim() - 1) :] if "parameter" in row.others else None
    for other in row.others:
        if other == "classes":
            rows = x.select(1, 0)
            picks = [rng.randrange(x.shape[1]) for _ in range(2 * rows.numel())]
            picks[0] = x.shape[1] - 1
            inputs.append(torch.tensor(picks, device=x.device)[::2].view(rows.shape))
        else:
            inputs.append(scattered(rng, x.shape if other == "like_x" else last_dimensions))
    return inputs
