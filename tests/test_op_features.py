"""What `kernels.op` takes and supplies. Where the kernel is not the subject, PyTorch stands in."""

import math
from collections.abc import Sequence

import pytest
import torch
from op_table import BACKENDS, close, exact, passes_opcheck, randn, weighed
from torch import Tensor

import op_by_op as kernels

needs_triton = pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
eager_and_compiled = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["eager", "compiled"],
)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def launch_of(op):
    """Give one launch to both backends."""
    return lambda launch: op.triton(op.metal(launch))


def with_gradients(function, *tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*tensors)
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    loss = sum(weighed(output) for output in outputs if output is not None)
    return outputs, torch.autograd.grad(loss, tensors, materialize_grads=True)


def agree(function, reference, *tensors):
    close(with_gradients(function, *tensors), with_gradients(reference, *exact(tensors)))


# Arguments and results.


@kernels.op(batched=["x", "bias"])
def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, power: int = 2) -> Tensor:
    return torch.empty_like(x)


def affine_reference(x, weight, bias=None, power=2):
    return x**power * weight + (0 if bias is None else bias)


@launch_of(affine)
def _(out, *args):
    out.copy_(affine_reference(*args))


@affine.backward
def _(saved, grad):
    dx = saved.power * affine(saved.x, saved.weight, power=saved.power - 1) * grad
    return dx, grad * saved.x**saved.power, grad if "bias" in saved.needs_grad else None


@eager_and_compiled
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, w, b: f(x, w),
        lambda f, x, w, b: f(x, w, None, power=3),
        lambda f, x, w, b: f(bias=b, weight=w, x=x),
    ],
    ids=["defaults", "none", "keywords"],
)
def test_optional_tensors_keywords_and_defaults(wrap, call):
    tensors = randn(2, 3), randn(3, seed=1), randn(2, 3, seed=2)
    agree(wrap(lambda *t: call(affine, *t)), lambda *t: call(affine_reference, *t), *tensors)


def test_the_operator_has_the_same_defaults():
    x, weight = randn(3), randn(3, seed=1)
    agree(affine.operator(), affine_reference, x, weight)
    assert passes_opcheck(affine.operator(), x.requires_grad_(), weight)


@eager_and_compiled
def test_parameters_may_have_names_that_the_runtime_uses(wrap):
    @kernels.op(mutates=["out"])
    def add(self: Tensor, out: Tensor, backend: int = 1) -> None:
        pass

    launch_of(add)(lambda self, out, backend: out.add_(self, alpha=backend))
    out = randn(3)
    wrap(lambda x: add(self=x, out=out, backend=2))(randn(3))
    close(out, 3 * randn(3))


def test_a_bad_call_names_the_argument():
    x = randn(3)
    for error, words, call in [
        (TypeError, "affine: missing.*weight", lambda: affine(x)),
        (TypeError, "affine: too many", lambda: affine(x, x, x, 2)),
        (TypeError, "affine: .*powers", lambda: affine(x, x, powers=2)),
        (TypeError, "power must be int, not float", lambda: affine(x, x, power=2.0)),
        (TypeError, "expected a Tensor.*NoneType for weight", lambda: affine(x, None)),
        (TypeError, "xs must be a list, not Tensor", lambda: scale_all(x, x)),
        (TypeError, "xs must be a list.*holds None", lambda: scale_all([x, None], x)),
        (RuntimeError, "same device", lambda: affine(x, x.to("meta"))),
        (NotImplementedError, "strided", lambda: affine(x, x.cpu().to_sparse())),
    ]:
        with pytest.raises(error, match=words):
            call()


@eager_and_compiled
@pytest.mark.parametrize(
    ("kind", "given", "received"),
    [
        (int, [3, -(2**40), True], [3, -(2**40), 1]),
        (float, [0.5, 1e-50, 2, -math.inf], [0.5, 1e-50, 2.0, -math.inf]),
        (int | float, [2, 2.0, 2**60 + 1], [2, 2.0, 2**60 + 1]),
        (bool, [True, False], [True, False]),
        (str, ["mean", 'two "words"'], ["mean", 'two "words"']),
        (torch.dtype, [torch.half, torch.int8], [torch.half, torch.int8]),
        (float | None, [None, 1], [None, 1.0]),
        (list[int], [(1, 2), [3, 4], []], [[1, 2], [3, 4], []]),
        (Sequence[float], [(0.5, 1), (1.5, 1), (2.5, 1)], [[0.5, 1.0], [1.5, 1.0], [2.5, 1.0]]),
        (list[bool] | None, [None, [True, False]], [None, [True, False]]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_a_scalar_reaches_the_launch_with_its_annotated_type(wrap, kind, given, received):
    @kernels.op
    def probe(x: Tensor, value: kind = given[0]) -> Tensor:
        return torch.empty_like(x)

    seen, function = [], wrap(probe)
    launch_of(probe)(lambda out, x, value: seen.append(value))
    for value in given:
        function(randn(2), value)
    function(randn(2))
    assert repr(seen) == repr([*received, received[0]])


def test_an_int_that_keeps_changing_is_not_compiled_in():
    compiled, x = torch.compile(affine, fullgraph=True, backend="aot_eager"), randn(3) / 4
    for power in range(2, 6):
        with torch.compiler.set_stance("fail_on_recompile" if power > 3 else "default"):
            close(compiled(x, x, power=power), exact(x) ** (power + 1))


def test_scalars_that_are_worked_out_from_dynamic_shapes():
    @kernels.op
    def resize(x: Tensor, shape: list[int], scale: float, negate: bool) -> Tensor:
        return x.new_empty(shape)

    @launch_of(resize)
    def _(out, x, shape, scale, negate):
        out.copy_(x.view(shape) * (-scale if negate else scale))

    def function(x):
        return resize(x, [x.shape[1], x.shape[0]], 1 / x.shape[0], x.shape[1] > 4)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, columns, sign in [(2, 3, 1), (2, 5, -1), (4, 5, -1)]:
        x = randn(rows, columns)
        close(compiled(x), sign * x.view(columns, rows) / rows)


@kernels.op
def scale_all(xs: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [torch.empty_like(x) for x in xs]


@launch_of(scale_all)
def _(outs, xs, factor):
    for out, x in zip(outs, xs, strict=True):
        torch.mul(x, factor, out=out)


@scale_all.backward
def _(saved, grads):
    dfactor = sum((grad * x).sum() for grad, x in zip(grads, saved.xs, strict=True))
    return scale_all(grads, saved.factor) if "xs" in saved.needs_grad else None, dfactor


@eager_and_compiled
def test_lists_of_tensors_in_and_out(wrap):
    a, b, factor = randn(3), randn(2, 2, seed=1), randn(seed=2)
    ours = wrap(lambda a, b, factor: scale_all((a, b, a), factor)[:2])
    agree(ours, lambda a, b, factor: [a * factor, b * factor], a, b, factor)
    agree(wrap(lambda factor: scale_all([a], factor)), lambda f: [exact(a) * f], factor)
    assert wrap(scale_all)([], factor) == []


def test_lists_under_transforms():
    def transformed(scale_all, a, b, factor):
        def loss(a, factor):
            return sum(map(weighed, scale_all([a, b], factor)))

        batch = torch.vmap(scale_all, in_dims=([0, None], None))([a, b], factor)
        return batch, torch.func.hessian(loss, (0, 1))(a, factor)

    tensors = randn(3), randn(2, seed=1), randn(seed=2)
    expected = transformed(lambda xs, factor: [x * factor for x in xs], *exact(tensors))
    close(transformed(scale_all, *tensors), expected)
    assert passes_opcheck(
        scale_all.operator(), [tensors[0].requires_grad_(), tensors[1]], tensors[2]
    )


@kernels.op
def top(x: Tensor, with_rest: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    shape = x.shape[:-1]
    rest = x.new_empty(shape) if with_rest else None
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64), rest


def top_reference(x, with_rest):
    value, index = x.max(-1)
    return value, index, x.sum(-1) - value if with_rest else None


@launch_of(top)
def _(out, x, with_rest):
    for destination, value in zip(out, top_reference(x, with_rest), strict=True):
        if destination is not None:
            destination.copy_(value)


top.formula(top_reference)


@eager_and_compiled
@pytest.mark.parametrize("with_rest", [False, True])
def test_integer_and_absent_outputs_with_only_a_formula(wrap, with_rest):
    agree(wrap(lambda x: top(x, with_rest)), lambda x: top_reference(x, with_rest), randn(3, 4))


@pytest.mark.parametrize("with_rest", [False, True])
def test_integer_and_absent_outputs_under_transforms(with_rest):
    def transformed(top, x):
        def present(x):
            return [y for y in top(x, with_rest) if y is not None]

        return torch.vmap(present)(x), torch.func.jacfwd(lambda x: present(x)[::2])(x)

    close(transformed(top, randn(3, 4)), transformed(top_reference, exact(randn(3, 4))))


def test_auxiliary_outputs_have_no_gradient_and_backward_is_told_what_is_wanted():
    @kernels.op(auxiliary=1)
    def pair(x: Tensor, other: Tensor, label: str) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    seen = []
    launch_of(pair)(lambda out, x, other, label: [y.copy_(x) for y in out])
    pair.save(lambda out, x, other, label: {"copy": out[1], "rank": x.dim()})
    pair.backward(lambda saved, grad: seen.append(saved) or (grad * saved.copy, None))
    x = randn(3).half().requires_grad_()
    y, copy = pair(x, randn(3), "first")
    y.sum().backward()
    assert not copy.requires_grad
    assert torch.equal(x.grad, x)
    assert (seen[0].needs_grad, seen[0].rank, seen[0].label) == ({"x": torch.half}, 1, "first")
    with pytest.raises(AttributeError, match=r"'other' was not saved.*`save`"):
        _ = seen[0].other


def test_an_output_that_was_allocated_as_a_view_can_be_written_in_place():
    @kernels.op
    def by_columns(x: Tensor) -> Tensor:
        return x.new_empty(x.shape[::-1]).t()

    launch_of(by_columns)(lambda out, x: out.copy_(x))
    by_columns.backward(lambda saved, grad: grad)
    assert by_columns(randn(2, 3)).stride() == (1, 2)
    agree(lambda x: by_columns(x).mul_(2), lambda x: 2 * x, randn(2, 3))


def test_a_launch_with_nothing_to_write_is_skipped():
    @kernels.op
    def column_sums(x: Tensor) -> Tensor:
        return x.new_empty(x.shape[1:])

    seen = []
    launch_of(column_sums)(lambda out, x: seen.append(x.shape))
    assert [column_sums(randn(*shape)).shape for shape in [(2, 0), (0, 2)]] == [(0,), (2,)]
    assert seen == [(0, 2)]


# Mutation.


@kernels.op(mutates=["params", "count"])
def descend(
    params: list[Tensor], grads: list[Tensor], count: Tensor | None = None, lr: float = 0.5
) -> None:
    pass


def descend_reference(params, grads, count=None, lr=0.5):
    for param, grad in zip(params, grads, strict=True):
        param -= lr * grad
    if count is not None:
        count += 1


@launch_of(descend)
def _(params, grads, count, lr):
    # A kernel sees memory, and does not tell autograd that it has written to it.
    assert not any(t.is_conj() or t.is_neg() for t in (*params, *grads))
    descend_reference([param.data for param in params], grads, count, lr)


def descent(dtype=torch.float32):
    params = [randn(3, dtype=dtype), randn(2, 2, seed=1, dtype=dtype).t()]
    return params, [param.cos() for param in params], randn()


@eager_and_compiled
@pytest.mark.parametrize("arguments", [2, 3])
def test_an_optimizer_step_on_a_list_of_parameters(wrap, arguments):
    args = descent()[:arguments]
    expected, params = exact(args), [param.requires_grad_() for param in args[0]]
    step = wrap(descend)
    for lr in (0.5, 0.25, 0.125):
        descend_reference(*expected, lr=lr)
        versions = [param._version for param in params]
        with torch.no_grad():
            assert step(*args, lr=lr) is None
        assert all(p._version > version for p, version in zip(params, versions, strict=True))
    close(args, expected)


def test_an_op_that_returns_nothing_passes_opcheck():
    assert passes_opcheck(descend.operator(), *descent())
    assert passes_opcheck(descend.operator(), *descent()[:2])


def test_a_write_never_loses_a_gradient_in_silence():
    x, grad = randn(3), randn(3, seed=1)
    with pytest.raises(RuntimeError, match="autograd cannot follow"):
        descend([x], [grad.clone().requires_grad_()])
    with pytest.raises(RuntimeError, match="autograd cannot follow"):
        torch.func.jvp(lambda grad: descend([x], [grad]) or x, (grad,), (grad,))
    assert torch.equal(x, randn(3))


@eager_and_compiled
def test_conj_bits_on_what_is_read_and_what_is_written(wrap):
    param, grad = (torch.complex(randn(3, seed=k), randn(3, seed=k + 1)) for k in (0, 2))
    expected = param - 0.5 * grad
    wrap(lambda param, grad: descend([param.conj()], [grad.conj()]))(param, grad)
    close(param, expected)


def test_a_tensor_with_a_lazy_bit_that_is_both_read_and_written():
    param = torch._neg_view(randn(3))
    descend([param], [param])
    close(param, -0.5 * randn(3))


# vmap.


@pytest.mark.parametrize(
    ("in_dims", "launches"), [((1, None, 0), 1), ((None, None, 0), 1), ((0, 0, None), 4)]
)
def test_vmap_is_one_launch_over_batched_arguments_and_a_loop_over_others(in_dims, launches):
    @kernels.op(batched=["x", "bias"])
    def counted(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.empty_like(x)

    seen = []
    launch_of(counted)(lambda out, *args: seen.append(out.copy_(affine_reference(*args))))
    counted.formula(affine_reference)
    shapes = {None: (3,), 0: (4, 3), 1: (3, 4)}
    tensors = [randn(*shapes[dim], seed=k) for k, dim in enumerate(in_dims)]
    agree(torch.vmap(counted, in_dims), torch.vmap(affine_reference, in_dims), *tensors)
    assert len(seen) == launches


def test_vmap_over_an_empty_batch():
    assert torch.vmap(affine)(randn(0, 3), randn(0, 3)).shape == (0, 3)


@eager_and_compiled
def test_vmap_writes_to_each_sample(wrap):
    def step(param, grad):
        descend([param], [grad])
        return grad

    params, grad = randn(3, 4), randn(3, seed=1)
    wrap(torch.vmap(step, (1, None)))(params, grad)
    close(params, randn(3, 4) - 0.5 * grad[:, None])
    with pytest.raises(RuntimeError, match="writes to params, so that argument must be batched"):
        torch.vmap(step, (None, 1))(grad, params)


# Autocast.


def lower_precision(compiled):
    if compiled and kernels.device().type == "mps":
        pytest.skip("PyTorch's compiler does not know that autocast is on for MPS")
    return torch.autocast(kernels.device().type, torch.bfloat16)


@eager_and_compiled
@pytest.mark.parametrize(
    ("policy", "cast"),
    [("float32", [torch.float32] * 2), ("lower", [torch.bfloat16] * 2), (None, None)],
)
def test_autocast_casts_the_floating_arguments_that_are_only_read(wrap, policy, cast):
    @kernels.op(autocast=policy, mutates=["state"])
    def first(xs: list[Tensor], state: Tensor, absent: Tensor | None = None) -> Tensor:
        return torch.empty_like(xs[0])

    @launch_of(first)
    def _(out, xs, state, absent):
        seen.append([tensor.dtype for tensor in (*xs, state)])
        assert not torch.is_autocast_enabled(out.device.type)
        out.copy_(xs[0])

    first.backward(lambda saved, grad: ([grad, *[None] * (len(saved.xs) - 1)], None, None))
    others = [torch.int32, torch.float64] if BACKENDS[0] == "triton" else [torch.int32]
    seen, dtypes = [], [torch.float16, torch.float32, *others, torch.float16]
    *xs, state = [randn(3, dtype=dtype) for dtype in dtypes]
    xs[0].requires_grad_()
    function = wrap(first)
    function(xs, state)
    with lower_precision(function is not first):
        y = function(xs, state)
    assert seen == [dtypes, [*cast, *dtypes[2:]] if cast else dtypes]
    assert y.dtype == seen[1][0]
    assert torch.equal(torch.autograd.grad(y.sum(), xs[0])[0], torch.ones_like(xs[0]))


@eager_and_compiled
@pytest.mark.parametrize("part", ["backward", "formula"])
def test_autocast_does_not_round_the_derivatives(wrap, part):
    @kernels.op(autocast="float32")
    def square(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    launch_of(square)(lambda out, x: out.copy_(x @ x))
    if part == "backward":
        square.backward(lambda saved, grad: grad @ saved.x.mT + saved.x.mT @ grad)
    else:
        square.formula(lambda x: x @ x)
    x = randn(3, 3)
    expected = with_gradients(lambda x: x @ x, exact(x))
    function = wrap(square)
    with lower_precision(function is not square):
        close(with_gradients(function, x), expected)
        close(torch.func.jvp(square, (x,), (x,))[1], 2 * expected[0][0])


# Backends.


@eager_and_compiled
@pytest.mark.parametrize("name", BACKENDS)
def test_backward_runs_on_the_backend_that_ran_forward(wrap, name):
    @kernels.op
    def marked(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    seen = []
    marked.triton(lambda out, x: seen.append("triton") or out.copy_(x))
    marked.metal(lambda out, x: seen.append("metal") or out.copy_(x))
    marked.backward(lambda saved, grad: marked(grad))
    with kernels.backend(name):
        x = randn(3).requires_grad_()
        y = wrap(marked)(x)
    with kernels.backend(next((other for other in BACKENDS if other != name), name)):
        y.sum().backward()
    assert seen == [name, name]


# Launches of real kernels.

METAL = """
#include <metal_stdlib>
using namespace metal;

kernel void chunk_sums(device const float* x, device float* partials, constant long& n,
                       constant long& chunks, uint2 at [[thread_position_in_grid]]) {
  float sum = 0.0f;
  for (long i = at.y * 32; i < n && i < (at.y + 1) * 32; i++) sum += x[at.x * n + i];
  partials[at.x * chunks + at.y] = sum;
}
"""

if "triton" in BACKENDS:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def chunk_sums(x_ptr, partials_ptr, n, chunks):
        row, chunk = tl.program_id(0), tl.program_id(1)
        column = chunk * 32 + tl.arange(0, 32)
        x = tl.load(x_ptr + row * n + column, column < n, other=0)
        tl.store(partials_ptr + row * chunks + chunk, tl.sum(x))

    @triton.autotune(
        [triton.Config({"BLOCK": block}) for block in (32, 64)], key=["n"], restore_value=["x_ptr"]
    )
    @triton.jit
    def double_in_place(x_ptr, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x_ptr + i, 2 * tl.load(x_ptr + i, i < n), i < n)

    @triton.jit
    def double_tile(source, destination):
        corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
        destination.store(corner, 2 * source.load(corner))

    @triton.jit
    def describe_and_double_tile(x_ptr, y_ptr, rows, columns):
        source = tl.make_tensor_descriptor(x_ptr, [rows, columns], [columns, 1], [16, 16])
        destination = tl.make_tensor_descriptor(y_ptr, [rows, columns], [columns, 1], [16, 16])
        double_tile(source, destination)


@eager_and_compiled
@pytest.mark.parametrize("name", BACKENDS)
def test_several_kernels_with_scratch_memory_on_a_2d_grid(wrap, name):
    @kernels.op
    def row_sums(x: Tensor) -> Tensor:
        return x.new_empty(len(x))

    @row_sums.triton
    def _(out, x):
        partials = x.new_empty(len(x), triton.cdiv(x.shape[1], 32))
        chunk_sums[tuple(partials.shape)](x, partials, x.shape[1], partials.shape[1])
        chunk_sums[len(x), 1](partials, out, partials.shape[1], 1)

    @row_sums.metal
    def _(out, x):
        partials = x.new_empty(len(x), math.ceil(x.shape[1] / 32))
        launch = kernels.compile_metal(METAL).chunk_sums
        launch(x, partials, x.shape[1], partials.shape[1], threads=tuple(partials.shape))
        launch(partials, out, partials.shape[1], 1, threads=(len(x), 1))

    with kernels.backend(name):
        x = randn(3, 100)
        close(wrap(row_sums)(x), exact(x).sum(1))


@needs_triton
@eager_and_compiled
def test_an_autotuned_kernel(wrap):
    @kernels.op(mutates=["x"])
    def double_(x: Tensor) -> None:
        pass

    @double_.triton
    def _(x):
        double_in_place[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))

    double_in_place.cache.clear()
    with kernels.backend("triton"):
        x = randn(100)
        wrap(double_)(x)
        assert torch.equal(x, 2 * randn(100))
    assert len(double_in_place.cache) == 1


@needs_triton
@pytest.mark.parametrize("made_on", ["host", "device"])
def test_tensor_descriptors_in_forward_and_backward(made_on):
    @kernels.op
    def double(x: Tensor) -> Tensor:
        return x.new_empty(x.shape)

    @double.triton
    def _(out, x):
        x, grid = x.contiguous(), tuple(triton.cdiv(size, 16) for size in x.shape)
        if made_on == "host":
            double_tile[grid](*[TensorDescriptor.from_tensor(t, [16, 16]) for t in (x, out)])
        else:  # This needs an allocator, and on a GPU backward runs in a thread of its own.
            describe_and_double_tile[grid](x, out, *x.shape)

    double.backward(lambda saved, grad: double(grad))
    with kernels.backend("triton"):
        agree(double, lambda x: 2 * x, randn(20, 24))
