"""Seeded property tests: any layout of any operand gives PyTorch's values and strides."""

import contextlib
import itertools
import math
import random

import pytest
import torch
from family_marks import FAMILIES, each_row, of_family
from op_table import TWINS, backend, close, exact, randn, thorough  # noqa: F401

import op_by_op as kernels
from op_by_op.backends.metal import host
from op_by_op.ops.case_types import Rowwise
from op_by_op.runtime.choice import BACKENDS

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore:Using a target size"),
]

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


def agree(call, inputs, rng, tolerance=2e-5, same_strides=True):
    """Compare values, strides and gradients with PyTorch's, and see the inputs unchanged."""
    inputs = [x.detach().requires_grad_(x.dtype != torch.int64) for x in inputs]
    before, wide = [memory(x).clone() for x in inputs], exact(inputs)
    y, expected = call(kernels, *inputs), call(TWINS, *wide)
    close(y, expected, tolerance)
    if same_strides and not any(x.is_neg() or x.is_conj() for x in inputs):  # PyTorch copies those.
        assert strides(y) == strides(call(TWINS, *[x.detach() for x in inputs]))
    incoming = scattered(rng, y.shape, y.dtype)
    close(
        torch.autograd.grad(y, [x for x in inputs if x.requires_grad], incoming),
        torch.autograd.grad(expected, [x for x in wide if x.requires_grad], exact(incoming)),
        tolerance,
    )
    torch.testing.assert_close([memory(x) for x in inputs], before, rtol=0, atol=0, equal_nan=True)


@seeds(6)
@each_row("row", "elementwise")
def test_elementwise(row, seed):
    rng = random.Random(f"{row.name}{seed}")
    shape = random_shape(rng)
    shapes = [shape] + [broadcastable(rng, shape) for _ in range(row.inputs - 1)]
    rng.shuffle(shapes)
    agree(
        row.call, [scattered(rng, s, row.dtype) for s in shapes], rng, same_strides=row.same_strides
    )


@each_row("row", "elementwise")
def test_one_number_stretched_over_a_dense_operand(row):
    call, dtype, rng = row.call, row.dtype, random.Random(0)
    inputs = [scattered(rng, [], dtype) for _ in range(row.inputs - 1)]
    inputs.insert(
        0, (randn(37) + 1j * randn(37, seed=1) if dtype.is_complex else randn(37)).requires_grad_()
    )
    wide = exact(inputs)
    for m, tensors in ((kernels, inputs), (TWINS, wide)):
        call(m, *tensors).sum().real.backward()
    close(inputs[0].grad, wide[0].grad)


@seeds(6)
def test_glu(seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 1)
    dim = rng.randrange(len(shape))
    shape[dim] *= 2
    agree(lambda m, x: m.glu(x, dim), [scattered(rng, shape)], rng)


@seeds(6)
@each_row("row", "writers")
def test_only_the_destination_is_written(row, seed):
    rng = random.Random(f"{row.name}{seed}")
    shape, dtype = random_shape(rng), row.dtype
    out = scattered(rng, shape, dtype, repeats=False)
    sources = scattered(rng, shape, dtype), scattered(rng, broadcastable(rng, shape), dtype)
    expected, guards = row.call(TWINS, *exact((out, *sources))), memory(out) == GUARD
    placed = out.stride(), out.data_ptr()
    row.call(kernels, out, *sources)
    close(out, expected)
    assert torch.equal(memory(out) == GUARD, guards)
    assert (out.stride(), out.data_ptr()) == placed


@seeds(6)
def test_contiguous(seed):
    rng = random.Random(seed)
    shape = random_shape(rng, 4)
    x, last = (
        scattered(rng, shape),
        torch.channels_last if len(shape) == 4 else torch.channels_last_3d,
    )
    for memory_format in (torch.contiguous_format, last):
        y = kernels.contiguous(x, memory_format)
        assert y.is_contiguous(memory_format=memory_format)
        assert torch.equal(y, x)
        assert kernels.contiguous(y, memory_format) is y


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", sorted(BACKENDS["triton"].DTYPES, key=str), ids=str)
def test_copy_converts_between_all_dtypes(source, backend):  # noqa: F811
    dtypes = BACKENDS[backend].DTYPES
    if source not in dtypes:
        with pytest.raises(TypeError, match="64-bit"):
            kernels.contiguous(torch.empty(2, 2, dtype=source, device="meta").t())
        return
    # All within every dtype's range: converting a float that overflows an integer is undefined.
    values = torch.tensor([0, 1, 0.4, 0.5j, 1.5 - 2j, 2.7, 100.3, 127, 1 + 2**-8, 1 + 3 * 2**-11])
    for target in dtypes:
        unsigned = torch.uint8 in (source, target)
        x = (values if unsigned else torch.cat([values, -values])).to(source)
        out = torch.empty(len(x), dtype=target, device=kernels.device())
        assert torch.equal(kernels.copy_(out, x.to(out.device)).cpu(), x.to(target)), target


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


@seeds(2)
@each_row("row", "rowwise")
def test_rows_in_any_layout(row, seed):
    rng = random.Random(f"{row.name}{seed}")
    x = scattered(rng, random_shape(rng, 2), repeats=row.expanded)
    agree(row.call, row_inputs(row, x, rng), rng, 1e-4, same_strides=row.same_strides)


@pytest.mark.parametrize("length", [1, 33, 2049, 8193, 16384, 16385])
@each_row("row", "rowwise", ["log_softmax", "layer_norm", "cross_entropy"])
def test_row_lengths_round_block_edges(row, length):
    rng = random.Random(length)
    x = randn(2 * length + 1)[length % 2 :][: 2 * length].view(2, length)  # Odd ones misaligned.
    agree(row.call, row_inputs(row, x, rng), rng, 1e-4)


@each_row("row", "rowwise", ["rms_norm", "layer_norm"])
def test_weight_gradients_over_many_rows(row):
    rng = random.Random(0)
    agree(row.call, row_inputs(row, randn(515, 24), rng), rng, 1e-4)


@pytest.mark.parametrize("length", [7, 20011])
@each_row("row", "rowwise", ["softmax", "log_softmax", "cross_entropy"])
def test_masked_and_extreme_logits(row, length):
    x = randn(4, length)
    x[0, :-2] = -math.inf  # Whole blocks hold nothing else.
    x[1] = -math.inf
    x[2] += 1e4
    x[3] = -3e38
    rng = random.Random(0)
    agree(row.call, row_inputs(row, x, rng), rng, 1e-4)


@pytest.mark.parametrize("length", [100, 20011])
def test_layer_norm_with_a_large_mean_or_no_variance(length):
    # Floats near 2^20 are 1/8 apart, so a mean kept in one float is off by up to 1/16. The kernels
    # must carry what that rounding loses, in forward and in backward, to get within 2e-5.
    x = randn(5, length)
    x[0] += 1e4
    x[1] += 2**20
    x[2] -= 2**20
    x[3], x[4] = 1234.5, 0
    inputs = [x, randn(length, seed=1), randn(length, seed=2)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    wide, incoming = exact(inputs), randn(5, length, seed=3)
    # Without variance, the input's gradient is the incoming one over sqrt(eps), 316 times as large.
    incoming[3:] /= 256
    y = kernels.layer_norm(x, (length,), *inputs[1:])
    # Subtracting a constant from a row changes nothing, and keeps the oracle's own sums accurate.
    expected = TWINS.layer_norm(wide[0] - wide[0].detach()[:, :1], (length,), *wide[1:])
    close(y, expected)
    close(
        torch.autograd.grad(y, inputs, incoming),
        torch.autograd.grad(expected, wide, exact(incoming)),
    )
    assert not kernels.layer_norm(x, (length,))[3:].any()


REDUCTIONS = [
    of_family(name, row, id=row.name) for name, family in FAMILIES.items() for row in family.rowwise
]
HUBER_MEAN = Rowwise("huber_mean", lambda m, x, y: m.huber_loss(x, y), ("like_x",))


@pytest.mark.parametrize("row", [*REDUCTIONS, of_family("huber", HUBER_MEAN, id="huber_mean")])
def test_reductions_give_the_same_bits_on_every_run(row, backend):  # noqa: F811
    inputs = row_inputs(row, randn(5, 2100), random.Random(0))
    varied = [t.requires_grad_() for t in inputs if t.is_floating_point()]
    # A missing barrier shows when the host build runs its threads in the opposite order.
    second = host.reversed_threads if backend == "metal" else contextlib.nullcontext
    runs = []
    for order in (contextlib.nullcontext, second):
        with order():
            y = row.call(kernels, *inputs)
            runs.append([y, *torch.autograd.grad(y, varied, randn(*y.shape, seed=2))])
    assert all(itertools.starmap(torch.equal, zip(*runs, strict=True)))
