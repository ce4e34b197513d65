"""Seeded property tests: any layout of any operand gives PyTorch's values and strides."""

import contextlib
import itertools
import math
import random

import pytest
import torch
from op_table import TWINS, backend, close, exact, randn  # noqa: F401

import op_by_op as kernels
from op_by_op.backends.metal import host
from op_by_op.runtime.choice import BACKENDS

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.filterwarnings("ignore:Using a target size"),
]

GUARD = 77


def seeds(count):
    """Metal gets four times as many, since Triton has to interpret or compile each layout."""
    names = kernels.available_backends()
    pairs = [
        (name, seed) for name in names for seed in range(count * (4 if name == "metal" else 1))
    ]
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
        10 * tolerance,
    )
    torch.testing.assert_close([memory(x) for x in inputs], before, rtol=0, atol=0, equal_nan=True)


ELEMENTWISE = {
    "hardswish": (1, lambda m, x: m.hardswish(x)),
    "clamp": (1, lambda m, x: m.clamp(x, -1.0, 0.5)),
    "clamp_tensors": (3, lambda m, x, low, high: m.clamp(x, low, high)),
    "swiglu": (2, lambda m, x, y: m.swiglu(x, y)),
    "huber_none": (2, lambda m, x, y: m.huber_loss(x, y, "none")),
    "huber_mean": (2, lambda m, x, y: m.huber_loss(x, y)),
    "sgn_complex": (1, lambda m, z: m.sgn(z)),
}


@seeds(6)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name, seed):
    rng, (count, call) = random.Random(f"{name}{seed}"), ELEMENTWISE[name]
    shape, dtype = random_shape(rng), torch.complex64 if "complex" in name else torch.float32
    shapes = [shape] + [broadcastable(rng, shape) for _ in range(count - 1)]
    rng.shuffle(shapes)
    agree(call, [scattered(rng, s, dtype) for s in shapes], rng, same_strides=name != "swiglu")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_one_number_stretched_over_a_dense_operand(name):
    count, call = ELEMENTWISE[name]
    dtype = torch.complex64 if "complex" in name else torch.float32
    rng = random.Random(0)
    inputs = [scattered(rng, [], dtype) for _ in range(count - 1)]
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


WRITERS = {
    "copy_": lambda m, out, x, y: m.copy_(out, y),
    "elu_": lambda m, out, x, y: m.elu(out, inplace=True),
    "clamp_min_": lambda m, out, x, y: m.clamp_min_(out, y),
    "clamp_out": lambda m, out, x, y: m.clamp(x, -1.0, 1.0, out=out),
    "clamp_max_out": lambda m, out, x, y: m.clamp_max(x, y, out=out),
    "sgn_complex_out": lambda m, out, x, y: m.sgn(x, out=out),
    "copy_complex_": lambda m, out, x, y: m.copy_(out, y),
}


@seeds(6)
@pytest.mark.parametrize("name", WRITERS)
def test_only_the_destination_is_written(name, seed):
    rng = random.Random(f"{name}{seed}")
    shape, dtype = random_shape(rng), torch.complex64 if "complex" in name else torch.float32
    out = scattered(rng, shape, dtype, repeats=False)
    sources = scattered(rng, shape, dtype), scattered(rng, broadcastable(rng, shape), dtype)
    expected, guards = WRITERS[name](TWINS, *exact((out, *sources))), memory(out) == GUARD
    placed = out.stride(), out.data_ptr()
    WRITERS[name](kernels, out, *sources)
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


ROWS = {
    "softmax": lambda m, x: m.softmax(x, 1),
    "log_softmax": lambda m, x: m.log_softmax(x, 1),
    "rms_norm": lambda m, x, w: m.rms_norm(x, w.shape, w, 1e-5),
    "layer_norm": lambda m, x, w, b: m.layer_norm(x, w.shape, w, b),
    "cross_entropy": lambda m, x, t: m.cross_entropy(x, t, reduction="none"),
    "cross_entropy_smoothed": lambda m, x, t: m.cross_entropy(x, t, label_smoothing=0.2),
    "cross_entropy_probabilities": lambda m, x, p: m.cross_entropy(x, p / x.shape[1]),
}
every_row_op = pytest.mark.parametrize("name", ROWS)


def row_inputs(name, x, rng):
    if "norm" in name:
        row = x.shape[rng.randint(1, x.dim() - 1) :]
        return [x] + [scattered(rng, row) for _ in range(1 + (name == "layer_norm"))]
    if "probabilities" in name:
        return [x, scattered(rng, x.shape)]
    if "cross_entropy" in name:
        rows = x.select(1, 0)
        picks = [rng.randrange(x.shape[1]) for _ in range(2 * rows.numel())]
        picks[0] = x.shape[1] - 1
        return [x, torch.tensor(picks, device=x.device)[::2].view(rows.shape)]
    return [x]


@seeds(2)
@every_row_op
def test_rows_in_any_layout(name, seed):
    rng = random.Random(f"{name}{seed}")
    x = scattered(rng, random_shape(rng, 2), repeats="norm" not in name)
    agree(ROWS[name], row_inputs(name, x, rng), rng, 1e-4, same_strides=name != "rms_norm")


@pytest.mark.parametrize("length", [1, 33, 2049, 8193, 16384, 16385])
@pytest.mark.parametrize("name", ["log_softmax", "layer_norm", "cross_entropy"])
def test_row_lengths_round_block_edges(name, length):
    rng = random.Random(length)
    x = randn(2 * length + 1)[length % 2 :][: 2 * length].view(2, length)  # Odd ones misaligned.
    agree(ROWS[name], row_inputs(name, x, rng), rng, 1e-4)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_weight_gradients_over_many_rows(name):
    rng = random.Random(0)
    agree(ROWS[name], row_inputs(name, randn(515, 24), rng), rng, 1e-4)


@pytest.mark.parametrize("length", [7, 20011])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_masked_and_extreme_logits(name, length):
    x = randn(4, length)
    x[0, :-2] = -math.inf  # Whole blocks hold nothing else.
    x[1] = -math.inf
    x[2] += 1e4
    x[3] = -3e38
    rng = random.Random(0)
    agree(ROWS[name], row_inputs(name, x, rng), rng, 1e-4)


@pytest.mark.parametrize("length", [100, 20011])
def test_layer_norm_with_a_large_mean_or_no_variance(length):
    x = randn(3, length)
    x[0] += 1e4
    x[1], x[2] = 1234.5, 0
    y = kernels.layer_norm(x, (length,))
    close(y, TWINS.layer_norm(exact(x), (length,)), 1e-3)  # The mean's own rounding is 5e-4.
    assert not y[1:].any()


@pytest.mark.parametrize("name", [*ROWS, "huber_mean"])
def test_reductions_give_the_same_bits_on_every_run(name, backend):  # noqa: F811
    x = randn(5, 2100)
    inputs = row_inputs(name, x, random.Random(0)) if name in ROWS else [x, randn(5, 2100, seed=1)]
    varied = [t.requires_grad_() for t in inputs if t.is_floating_point()]
    call = ROWS.get(name) or ELEMENTWISE[name][1]
    # A missing barrier shows when the host build runs its threads in the opposite order.
    second = host.reversed_threads if backend == "metal" else contextlib.nullcontext
    runs = []
    for order in (contextlib.nullcontext, second):
        with order():
            y = call(kernels, *inputs)
            runs.append([y, *torch.autograd.grad(y, varied, randn(*y.shape, seed=2))])
    assert all(itertools.starmap(torch.equal, zip(*runs, strict=True)))
