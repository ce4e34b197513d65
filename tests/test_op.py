"""Two ops written with `kernels.op` as a reader writes them: one has two outputs, one mutates."""

import pytest
import torch
from op_table import BACKENDS, backend, close, exact, passes_opcheck, randn, weighed  # noqa: F401
from torch import Tensor

import op_by_op as kernels

pytestmark = pytest.mark.usefixtures("backend")

METAL = """
#include <metal_stdlib>
using namespace metal;

kernel void moments(device const float* x, device float* mean, device float* variance,
                    constant long& n, constant long* strides,
                    uint row [[thread_position_in_grid]]) {
  x += row * strides[0];
  float sum = 0.0f, squares = 0.0f;
  for (long i = 0; i < n; i++) sum += x[i * strides[1]];
  for (long i = 0; i < n; i++) {
    float gap = x[i * strides[1]] - sum / n;
    squares += gap * gap;
  }
  mean[row] = sum / n;
  variance[row] = squares / n;
}

kernel void moments_backward(device float* dx, device const float* x, device const float* mean,
                             device const float* dmean, device const float* dvariance,
                             constant long& n, uint i [[thread_position_in_grid]]) {
  dx[i] = (dmean[i / n] + 2.0f * (x[i] - mean[i / n]) * dvariance[i / n]) / n;
}

kernel void track(device float* y, device const float* x, device float* average,
                  constant float& rate, constant long* strides,
                  uint i [[thread_position_in_grid]]) {
  float gap = x[i * strides[0]] - average[i * strides[1]];
  y[i] = precise::exp(gap);
  average[i * strides[1]] += rate * gap;
}

kernel void product(device float* y, device const float* a, device const float* b,
                    constant long* strides, uint i [[thread_position_in_grid]]) {
  y[i] = a[i * strides[0]] * b[i * strides[1]];
}
"""
library = kernels.compile_metal(METAL) if "metal" in BACKENDS else None

if "triton" in BACKENDS:
    import triton
    import triton.language as tl

    @triton.jit
    def moments_kernel(x_ptr, mean_ptr, variance_ptr, n, strides, BLOCK: tl.constexpr):
        row, column = tl.program_id(0), tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * strides[0] + column * strides[1], column < n, other=0)
        mean = tl.sum(x) / n
        gap = tl.where(column < n, x - mean, 0)
        tl.store(mean_ptr + row, mean)
        tl.store(variance_ptr + row, tl.sum(gap * gap) / n)

    @triton.jit
    def moments_backward_kernel(
        dx_ptr, x_ptr, mean_ptr, dmean_ptr, dvar_ptr, n, BLOCK: tl.constexpr
    ):
        row, column = tl.program_id(0), tl.arange(0, BLOCK)
        gap = tl.load(x_ptr + row * n + column, column < n) - tl.load(mean_ptr + row)
        dx = (tl.load(dmean_ptr + row) + 2 * gap * tl.load(dvar_ptr + row)) / n
        tl.store(dx_ptr + row * n + column, dx, column < n)

    @triton.jit
    def track_kernel(y_ptr, x_ptr, average_ptr, rate, strides, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        average = tl.load(average_ptr + i * strides[1], i < n)
        gap = tl.load(x_ptr + i * strides[0], i < n) - average
        tl.store(y_ptr + i, tl.exp(gap), i < n)
        tl.store(average_ptr + i * strides[1], average + rate * gap, i < n)

    @triton.jit
    def product_kernel(y_ptr, a_ptr, b_ptr, strides, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        a, b = tl.load(a_ptr + i * strides[0], i < n), tl.load(b_ptr + i * strides[1], i < n)
        tl.store(y_ptr + i, a * b, i < n)


# An op with two outputs.


@kernels.op(batched=["x"])
def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance along the last dimension."""
    return x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1])


@moments.triton
def _(out, x):
    rows, n = x.reshape(-1, x.shape[-1]), x.shape[-1]
    moments_kernel[(len(rows),)](rows, *out, n, rows.stride(), triton.next_power_of_2(n))


@moments.metal
def _(out, x):
    rows, n = x.reshape(-1, x.shape[-1]), x.shape[-1]
    library.moments(rows, *out, n, rows.stride(), threads=len(rows))


@moments.save
def _(out, x):
    return {"x": x, "mean": out[0]}


@moments.backward
def _(saved, dmean, dvariance):
    return moments_backward(saved.x, saved.mean, dmean, dvariance)


@kernels.op
def moments_backward(x: Tensor, mean: Tensor, dmean: Tensor, dvariance: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@moments_backward.triton
def _(dx, *tensors):
    packed, n = [tensor.contiguous() for tensor in tensors], dx.shape[-1]
    moments_backward_kernel[(dx.numel() // n,)](dx, *packed, n, triton.next_power_of_2(n))


@moments_backward.metal
def _(dx, *tensors):
    packed = [tensor.contiguous() for tensor in tensors]
    library.moments_backward(dx, *packed, dx.shape[-1], threads=dx.numel())


@moments_backward.formula
def _(x, mean, dmean, dvariance):
    return (dmean[..., None] + 2 * (x - mean[..., None]) * dvariance[..., None]) / x.shape[-1]


# An op that mutates an argument.


@kernels.op(mutates=["average"])
def track(x: Tensor, average: Tensor, rate: float = 0.25) -> Tensor:
    """Return exp(x - average), and then move the running average towards x."""
    if x.dim() != 1 or x.shape != average.shape:
        raise ValueError("track takes two vectors of one length")
    return x.new_empty(x.shape)


@track.triton
def _(y, x, average, rate):
    strides = x.stride() + average.stride()
    track_kernel[(triton.cdiv(len(x), 32),)](y, x, average, rate, strides, len(x), 32)


@track.metal
def _(y, x, average, rate):
    library.track(y, x, average, rate, x.stride() + average.stride(), threads=len(x))


@track.save
def _(y, x, average, rate):
    return {"y": y}


@track.backward
def _(saved, dy):
    return product(saved.y, dy), None


@kernels.op
def product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape)


@product.triton
def _(y, a, b):
    product_kernel[(triton.cdiv(len(y), 32),)](y, a, b, a.stride() + b.stride(), len(y), 32)


@product.metal
def _(y, a, b):
    library.product(y, a, b, a.stride() + b.stride(), threads=len(y))


@product.formula
def _(a, b):
    return a * b


def moments_reference(x):
    return x.mean(-1), x.var(-1, correction=0)


def track_reference(x, average, rate=0.25):
    y = (x - average.clone()).exp()
    average.lerp_(x.detach(), rate)
    return y


def results(function, x, *buffers):
    """Return the outputs, the gradient of x, and the buffers as the call left them."""
    x = x.detach().requires_grad_()
    outputs = function(x, *buffers)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, torch.autograd.grad(sum(map(weighed, outputs)), x), buffers


def vectors(n=40):
    """Return an x and an average, neither of them contiguous."""
    return (randn(n, 2) / 4)[:, 1], (randn(n, 3, seed=1) / 4)[:, 2]


def agree(function, reference, *tensors):
    expected = results(reference, *exact(tensors))
    close(results(function, *tensors), expected)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_the_op_with_two_outputs(compiler):
    function = torch.compile(moments, fullgraph=True) if compiler else moments
    agree(function, moments_reference, randn(7, 3).t())


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_the_op_that_mutates(compiler):
    function = torch.compile(track, fullgraph=True) if compiler else track
    agree(function, track_reference, *vectors())


def test_both_pass_opcheck():
    x, average = vectors()
    for op, args in [
        (moments, (randn(7, 3).t().requires_grad_(),)),
        (track, (x.requires_grad_(), average, 0.5)),
    ]:
        assert passes_opcheck(op.operator(), *args)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_writes_keep_their_order_and_reach_a_view(compiler):
    def steps(step):
        def run(x, state):
            first = step(x, state[1])
            between = state.sum(0)
            step(2 * x, state[1], rate=0.5)  # Its result is unused, but it must still run.
            return first * between, step(x, state[0])

        return run

    compiled = torch.compile(steps(track), fullgraph=True, backend=compiler)
    agree(compiled, steps(track_reference), vectors()[0], randn(2, 40, seed=2) / 4)


def test_one_graph_serves_every_size():
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    compiled = torch.compile(lambda x, average: track(moments(x)[1], average), **options)

    def reference(x, average):
        return track_reference(moments_reference(x)[1], average)

    agree(compiled, reference, randn(3, 5) / 4, randn(3) / 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(compiled, reference, randn(6, 9) / 4, randn(6) / 4)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_mutates_and_has_gradients(strict):
    class Model(torch.nn.Module):
        def forward(self, x, average):
            return track(moments(x)[1], average)

    def reference(x, average):
        return track_reference(moments_reference(x)[1], average)

    rows = {0: torch.export.Dim("rows")}
    example = randn(3, 5), randn(3)
    program = torch.export.export(Model(), example, dynamic_shapes=(rows, rows), strict=strict)
    assert {moments.operator(), track.operator()} <= {node.target for node in program.graph.nodes}
    for form in (program, program.run_decompositions({})):
        x, average = randn(6, 5) / 4, randn(6) / 4
        wide = exact((x, average))
        close((form.module()(x, average), average), (reference(*wide), wide[1]))
    agree(program.module(), reference, randn(6, 5) / 4, randn(6) / 4)


def test_meta_tensors_are_checked_and_get_shapes():
    x = torch.empty(3, 5, device="meta", requires_grad=True)
    y = track(moments(x)[1], torch.empty(3, device="meta"))
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert (y.shape, dx.shape, dx.is_meta) == ((3,), (3, 5), True)
    with pytest.raises(ValueError, match="two vectors"):
        track(x, x.detach())


def test_forward_mode_and_second_derivatives():
    def derivatives(moments, track, x, average):
        def loss(x):
            mean, variance = moments(x)
            return weighed(track(variance, average.clone())) + weighed(mean)

        with torch.autograd.forward_ad.dual_level():
            dual = loss(torch.autograd.forward_ad.make_dual(x, x.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return tangent, torch.func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x)

    tensors = randn(2, 3) / 4, randn(2, seed=1) / 4
    expected = derivatives(moments_reference, track_reference, *exact(tensors))
    close(derivatives(moments, track, *tensors), expected)


def test_forward_mode_around_a_vmap_that_writes():
    x, average = randn(2, 3) / 4, randn(2, 3, seed=1) / 4
    wide_x, wide_average = exact((x, average))
    y = track_reference(wide_x, wide_average)
    tangent = torch.func.jvp(lambda x: torch.vmap(track)(x, average), (x,), (x,))[1]
    close((tangent, average), (y * wide_x, wide_average))
    with pytest.raises(RuntimeError, match="writes to average"):
        torch.func.jvp(lambda average: torch.vmap(track)(x, average), (average,), (x,))


def test_an_output_that_nothing_uses_has_a_gradient_of_zero():
    agree(lambda x: moments(x)[1], lambda x: moments_reference(x)[1], randn(3, 5))


def test_a_gradient_without_storage():
    x = randn(3, 5).requires_grad_()
    mean, variance = moments(x)
    y = track(variance, randn(3))
    seen = []
    y.register_hook(lambda grad: seen.append(grad._is_zerotensor()))
    (y.sgn().sum() + mean.sum()).backward()
    assert seen == [True]
    close(x.grad, torch.full_like(x, 1 / 5))


def test_neg_bits_on_what_is_read_and_what_is_written():
    x, average = map(torch._neg_view, vectors())
    agree(track, track_reference, x, average)
    assert average.is_neg()


def test_a_write_raises_the_version_counter():
    for function in (track, track.operator(), torch.compile(track, backend="aot_eager")):
        x, average = vectors()
        loss = (randn(40).requires_grad_() * average).sum()
        function(x, average)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert x._version == 0


def test_a_write_that_cannot_be_made_is_refused_before_it_starts():
    x, memory = randn(4), randn(5, seed=1)
    with torch.inference_mode():
        frozen = memory.clone()[:4]
    for words, args in [
        ("writes to average.*no_grad", (x, memory[:4].requires_grad_())),
        ("more than one element", (x, memory[:1].expand(4))),
        ("they overlap", (memory[1:], memory[:4])),
        ("inference tensor", (x, frozen)),
    ]:
        for function in (track, track.operator()):
            with pytest.raises(RuntimeError, match=words):
                function(*args)
    assert torch.equal(memory, randn(5, seed=1))
    assert torch.equal(frozen, memory[:4])
