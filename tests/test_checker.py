"""The checker, both ways: right functions pass, and wrong ones fail for the right reason."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from family_marks import of_family

import op_by_op as kernels
from op_by_op.__main__ import main
from op_by_op.checking import check, checker, suite
from op_by_op.ops.gated.cases import swiglu
from op_by_op.runtime.choice import executor

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def pytorchs_ops_are_right(monkeypatch):
    """The kernels here are made of PyTorch's ops, and on MPS some of those lose a NaN."""
    if kernels.device().type == "mps":
        monkeypatch.setattr(checker, "device", lambda: torch.device("cpu"))


def in_float32(fn):
    """Compute as a kernel does: widen, work in float32, round once, in the input's layout."""

    def kernel(*tensors):
        wide = [x.float() if x.dtype in (F16, BF16) else x for x in tensors]
        return fn(*wide).to(tensors[0].dtype)

    return kernel


def custom(forward, backward):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x: Op.apply(x)


def relu_backward(grad, x):
    return torch.where(x > 0, grad, 0)


def as_if_dense(x):
    """What a kernel reads if it takes the pointer and ignores the strides."""
    if x._is_zerotensor():
        return x
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def raw_memory(x):
    """What a kernel reads if it follows the strides but knows nothing of lazy bits."""
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def gpu_exp(x):
    """exp by way of exp2, whose error grows with x, flushing subnormal results."""
    if x.dtype == torch.float64:
        return x.exp()
    y = torch.exp2(x * math.log2(math.e))
    return y * (y >= torch.finfo(F32).tiny)


def running_sum(x):
    """A sum in x's own dtype, 32 lanes wide."""
    total = x.new_zeros(32)
    for block in F.pad(x.flatten(), (0, -x.numel() % 32)).view(-1, 32):
        total = total + block
    return total.sum()


def softmax_online(x):
    shifted = gpu_exp(x - x.amax(-1, keepdim=True).detach()) if x.numel() else x
    return (shifted * shifted.flip(-1).sum(-1, keepdim=True).reciprocal()).contiguous()


def layer_norm(x, weight, bias, one_pass=False):
    mean = x.mean(-1, keepdim=True)
    variance = (x * x).mean(-1, True) - mean**2 if one_pass else ((x - mean) ** 2).mean(-1, True)
    return ((x - mean) * (variance + 1e-5).rsqrt() * weight + bias).contiguous()


def torch_layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def huber_terms(x, target):
    return F.huber_loss(x, target, reduction="none")


def norm_inputs(rows=37, width=67):
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=rng) for shape in [(rows, width), (width,), (width,)]]


# What the checker rightly finds in PyTorch 2.11's own CUDA kernels.
FAULTS_ON_CUDA = {
    # A listed convention: in float64, these multiply by float32's 1/6.
    **dict.fromkeys(("hardsigmoid", "hardswish"), lambda failure: failure.dtype == "float64"),
    # The foreach ops refuse to write to a tensor that has a negative bit.
    "AdamW": lambda failure: failure.kind == "exception" and failure.tried.endswith("neg bit"),
    # The input's gradient is NaN where it should be zero.
    "group_norm": lambda failure: failure.tried == "storage-less zero gradient",
}


# A family's rows name the kinks of each op. They only ever tighten the default tolerance.
@pytest.mark.parametrize("entry", [of_family(e.family, e, id=e.name) for e in suite.entries()])
def test_pytorch_passes(entry):
    report = entry.check(entry.twin)
    if entry.op in FAULTS_ON_CUDA and kernels.device().type == "cuda":
        assert all(map(FAULTS_ON_CUDA[entry.op], report.failures)), str(report)
    else:
        assert report.ok, str(report)
    assert sum(tally.tried for tally in report.tallies.values()) >= 20


RIGHT = {
    "approximate exp": (in_float32(gpu_exp), torch.exp, {"atol": 0, "derivatives": 0}),
    "flushed exp in a gradient": (
        custom(
            partial(F.elu, alpha=2.0),
            lambda grad, x: torch.where(x > 0, grad, 2 * grad * gpu_exp(x.clamp(max=0))),
        ),
        partial(F.elu, alpha=2.0),
        {"atol": 0, "dtypes": F32, "derivatives": 1},
    ),
    "tanh from sigmoid": (in_float32(lambda x: 2 * torch.sigmoid(2 * x) - 1), torch.tanh, {}),
    "hardswish without overflow": (
        in_float32(lambda x: x * ((x + 3).clamp(0, 6) / 6)),
        F.hardswish,
        {"kinks": (-3, 3), "derivatives": 0},
    ),
    "swiglu rounded once": (in_float32(lambda a, b: F.silu(a) * b), swiglu, {"inputs": 2}),
    "glu rounded once": (in_float32(F.glu), F.glu, {"inputs": 1}),
    "another order of summation": (
        in_float32(lambda x, t: running_sum(huber_terms(x, t)) / x.numel()),
        F.huber_loss,
        {"inputs": 2, "derivatives": 0},
    ),
    "softmax": (in_float32(softmax_online), partial(F.softmax, dim=-1), {"inputs": 1}),
    "layer_norm over many rows": (
        in_float32(layer_norm),
        torch_layer_norm,
        {"inputs": norm_inputs(1500, 5), "dtypes": (BF16, F32)},
    ),
    "a raw forward kernel": (lambda x: x.detach().relu(), F.relu, {"derivatives": 0}),
    "any strides, if asked": (lambda x: x.contiguous().relu(), F.relu, {"strides": False}),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernel_passes(name):
    fn, reference, options = RIGHT[name]
    report = check(fn, reference, **options)
    assert report.ok, str(report)


def truncating(x):
    wide = F.silu(x.float())
    return (wide.view(torch.int32) & -(2**16)).view(F32).to(x.dtype)


def drops_the_tail(x):
    y = x.relu()
    if x.ndim == 1 and len(x) > 8192:
        y = torch.cat([y[:8192], torch.zeros_like(y[8192:]) - 1])
    return y


def overwrites_its_input(x):
    y = x.relu()
    if x.is_contiguous():
        x.data.relu_()
    return y


def overwrites_the_gradient(grad, x):
    return grad.data.mul_(x > 0) if grad.is_contiguous() else relu_backward(grad, x)


def fails_when_empty(x):
    if not x.numel():
        raise ZeroDivisionError("no blocks")
    return x.relu()


def hardswish_backward(grad, x):
    return torch.where(x < -3, 0, torch.where(x <= 3, grad * (x / 3 + 0.5), grad))


calls = itertools.count()
hardshrink = partial(F.hardshrink, lambd=0.3)
FORWARD = {"derivatives": 0}

# name: (function, reference, options, the kind of failure, words in its summary)
WRONG = {
    "relu's gradient at 0": (
        custom(F.relu, lambda grad, x: torch.where(x >= 0, grad, 0)),
        *(F.relu, {}, "gradient", "special values"),
    ),
    "hardswish's gradient at 3": (
        custom(F.hardswish, hardswish_backward),
        *(F.hardswish, {"kinks": (-3, 3), "dtypes": BF16}, "gradient", "special values"),
    ),
    "threshold not rounded": (
        in_float32(hardshrink),
        *(hardshrink, {"kinks": (-0.3, 0.3), "dtypes": BF16}, "value", "got 0.30078125"),
    ),
    "NaN lost": (lambda x: torch.where(x > 0, x, 0), F.relu, {}, "value", "expected nan"),
    "mask by product": (lambda x: x * (x > 0), F.relu, {}, "value", "got nan, expected 0.0"),
    "cancellation": (lambda x: x.exp() - 1, torch.expm1, {"atol": 0}, "value", "special values"),
    "overflow": (
        lambda x: x.exp() / (1 + x.exp()),
        *(torch.sigmoid, FORWARD, "value", "got nan, expected 1.0"),
    ),
    "one bad float16": (
        lambda x: torch.where(x == 1.2344, 0, x.relu()),
        *(F.relu, {"dtypes": F16}, "value", "1.234375"),
    ),
    "float64 computed in float32": (
        lambda x: F.silu(x.float()).to(x.dtype),
        *(F.silu, {"dtypes": torch.float64}, "value", "random values"),
    ),
    "the other gelu": (partial(F.gelu, approximate="tanh"), F.gelu, {}, "value", "random values"),
    "truncating store": (truncating, F.silu, {"dtypes": BF16, **FORWARD}, "rounding", "truncated"),
    "bfloat16 accumulator": (
        lambda x, t: running_sum(huber_terms(x, t)) / x.numel(),
        *(F.huber_loss, {"dtypes": BF16, **FORWARD}, "value", "lengths"),
    ),
    "float16 accumulator": (
        lambda x, t: running_sum(huber_terms(x, t)) / x.numel(),
        *(F.huber_loss, {"dtypes": F16, **FORWARD}, "value", "got inf"),
    ),
    "softmax without the maximum": (
        lambda x: (x.exp() / x.exp().sum(-1, keepdim=True)).contiguous(),
        *(partial(F.softmax, dim=-1), {}, "value", "large values"),
    ),
    "variance in one pass": (
        partial(layer_norm, one_pass=True),
        *(torch_layer_norm, {"inputs": norm_inputs()}, "value", "a large mean"),
    ),
    "last block": (drops_the_tail, F.relu, {}, "value", "shape (8193,)"),
    "empty": (fails_when_empty, F.relu, {}, "exception", "ZeroDivisionError: no blocks"),
    "input strides": (lambda x: as_if_dense(x).relu(), F.relu, {}, "value", "input 0 transposed"),
    "second input's strides": (
        lambda a, b: a * as_if_dense(b),
        *(torch.mul, FORWARD, "value", "input 1 transposed"),
    ),
    "gradient strides": (
        custom(F.relu, lambda grad, x: relu_backward(as_if_dense(grad), x)),
        *(F.relu, {}, "gradient", "gradient transposed"),
    ),
    "neg bit": (lambda x: raw_memory(x).relu(), F.relu, FORWARD, "value", "neg bit"),
    "conj bit": (
        lambda x: raw_memory(x.resolve_neg()).sgn(),
        *(torch.sgn, {"dtypes": torch.complex64, **FORWARD}, "value", "conj bit"),
    ),
    "zero gradient": (
        custom(F.relu, lambda grad, x: relu_backward(raw_memory(grad.resolve_neg()), x)),
        *(F.relu, {}, "gradient", "storage-less zero"),
    ),
    "no broadcasting": (
        lambda a, b: a + b.reshape(a.shape),
        *(torch.add, {}, "exception", "broadcasting"),
    ),
    "output strides": (lambda x: x.contiguous().relu(), F.relu, {}, "strides", "transposed"),
    "output dtype": (lambda x: x.relu().float(), F.relu, {"dtypes": F16}, "dtype", "float32"),
    "output shape": (lambda x: x.relu().flatten(), F.relu, {}, "shape", "shape ()"),
    "not a tensor": (lambda x: None, F.relu, {}, "type", "NoneType"),
    "no grad_fn": (lambda x: x.detach().relu(), F.relu, {}, "autograd", "derivatives=0"),
    "backward is not differentiable": (
        custom(torch.sin, lambda grad, x: grad * x.detach().cos()),
        *(torch.sin, {}, "second derivative", "input 0"),
    ),
    "input changed": (overwrites_its_input, F.relu, {}, "mutation", "input 0"),
    "gradient changed": (
        custom(F.relu, overwrites_the_gradient),
        *(F.relu, {"derivatives": 1}, "mutation", "the gradient"),
    ),
    "other bits each run": (
        lambda x: x.relu() * (1 + 2**-23 * (next(calls) % 2)),
        *(F.relu, {}, "determinism", "second run"),
    ),
    "integers through float32": (
        lambda x: x.float().relu().to(x.dtype),
        *(F.relu, {"dtypes": torch.int32}, "value", "special values"),
    ),
    "ignored targets counted": (
        lambda x, t: F.cross_entropy(x, t, reduction="sum") / len(t),
        F.cross_entropy,
        *({"inputs": (norm_inputs(3, 5)[0], torch.tensor([1, -100, 4]))}, "value", "as given"),
    ),
}


def reject(name):
    fn, reference, options, kind, words = WRONG[name]
    report = check(fn, reference, **{"dtypes": F32, **options})
    matching = [f for f in report.failures if f.kind == kind and words in f.summary]
    assert not report and matching, str(report)
    return matching[0]


@pytest.mark.parametrize("name", WRONG)
def test_wrong_kernel_is_rejected(name):
    if WRONG[name][2].get("dtypes") == torch.float64 and kernels.device().type == "mps":
        pytest.skip("MPS has no float64")
    assert len(reject(name).source) < 3000


@pytest.mark.parametrize(
    "name",
    [
        "relu's gradient at 0",
        "threshold not rounded",
        "truncating store",
        "last block",
        "input strides",
        "gradient strides",
        "neg bit",
        "conj bit",
        "backward is not differentiable",
        "variance in one pass",
    ],
)
def test_the_source_of_a_failure_reproduces_it(name):
    source = reject(name).source
    results = []
    for fn in WRONG[name][:2]:
        scope = {"fn": fn}
        exec(source, scope)
        result = scope["result"]
        results.append(result[0] if isinstance(result, tuple) else result)
    with pytest.raises((AssertionError, TypeError)):  # TypeError: one of the two is None
        torch.testing.assert_close(*results, rtol=1e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", kernels.available_backends())
def test_only_metal_may_take_a_subnormal_for_zero(name):
    def sign_from(least):
        return lambda x: torch.where(x.abs() < least, 0, x).sign()

    options, tiny = {"dtypes": (BF16, F32), "derivatives": 0}, torch.finfo(F32).tiny
    with kernels.backend(name):
        assert check(torch.sign, torch.sign, **options)
        assert check(sign_from(tiny), torch.sign, **options).ok == (name == "metal")
        assert not check(sign_from(4 * tiny), torch.sign, **options)
        assert not check(sign_from(torch.finfo(F16).tiny), torch.sign, dtypes=F16, derivatives=0)


def test_a_kernel_that_ignores_expansion_reads_poison():
    def relu(x):
        return (as_if_dense(x) if 0 in x.stride() else x).relu()

    report = check(relu, F.relu, dtypes=F32, derivatives=0)
    assert [(f.tried, f.got) for f in report.failures] == [
        ("input 0 expanded", "nan"),
        ("input 0 expanded scalar", "nan"),
    ]


def test_examples_keep_their_shapes_layout_and_integers():
    seen = []
    logits, target = norm_inputs(5, 3)[0].t(), torch.tensor([4, 0, 2])

    def loss(x, t):
        seen.append((x.shape, t.tolist() if t.stride() != (0,) else [4, 0, 2], x.stride()))
        return F.cross_entropy(x, t)

    assert check(loss, F.cross_entropy, (logits, target))
    assert seen[0][2] == logits.stride()
    assert all(call[:2] == ((3, 5), [4, 0, 2]) for call in seen)


def test_cost_of_a_unary_op_and_the_global_generator():
    count = itertools.count()
    forward = lambda x: (next(count), x.relu())[1]  # noqa: E731
    backward = lambda grad, x: (next(count), relu_backward(grad, x))[1]  # noqa: E731
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check(custom(forward, backward), F.relu, kinks=[0])
    assert report.ok, str(report)
    assert 100 < next(count) <= 250
    assert torch.equal(torch.get_rng_state(), state)


def test_report_as_text_and_html():
    from IPython.lib.pretty import pretty

    def fn(x):
        raise ValueError("<script>")

    report = check(fn, F.relu, dtypes=F32, name="<b>mine</b>")
    assert report.executor == executor() and "No Triton or Metal launch" in str(report)
    assert pretty(report) == "<b>mine</b>: FAILED"
    assert all(part in str(report) for part in (executor(), "<script>", "sign of zero", "lengths"))
    html = report._repr_html_()
    assert "<script>" not in html and "<b>" not in html and "&lt;b&gt;mine" in html
    assert str(check(fn, F.relu, dtypes=F32, name="<b>mine</b>")) == str(report)


def test_a_missing_second_derivative_is_stated():
    assert "no second derivative" in str(check(F.hardsigmoid, F.hardsigmoid, dtypes=F32))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"reference": None}, TypeError, "callable"),
        ({"reference": lambda x: 1.0}, TypeError, "must return a tensor"),
        ({"reference": F.silu, "dtypes": torch.int32}, ValueError, "refused every input"),
        ({"inputs": 0}, ValueError, "at least one"),
        ({"inputs": [0.5]}, ValueError, "at least one"),
        ({"inputs": "m n"}, TypeError, "goes in shapes="),
        ({"inputs": [[torch.ones(2)]]}, TypeError, "list of tensors"),
        ({"inputs": [torch.ones(2), ...]}, ValueError, "shapes= is needed"),
        ({"inputs": [lambda x, n: x]}, TypeError, "takes n, which shapes= does not name"),
        ({"inputs": [lambda x: 1]}, TypeError, "maker of input 0 must return a tensor"),
        ({"shapes": (3, 4)}, TypeError, "shapes must be text"),
        ({"shapes": "(m, k)"}, ValueError, "not a name, a number or a multiple"),
        ({"shapes": "m -1"}, ValueError, "not a name"),
        ({"shapes": "m k, k n", "inputs": 1}, ValueError, "describes 2 tensors"),
        ({"shapes": "n n", "inputs": torch.ones(2, 3)}, ValueError, "do not fit"),
        ({"shapes": "n 1000000"}, ValueError, "limit is"),
        ({"shapes": "1000000 1000000"}, ValueError, "limit is"),
        ({"reference": torch.mm, "shapes": "m k, n k"}, ValueError, "refuses these shapes at m="),
        ({"level": "strides"}, ValueError, "level must be"),
        ({"kinks": [math.nan]}, ValueError, "finite"),
        ({"dtypes": []}, ValueError, "empty"),
        ({"dtypes": ["float32"]}, TypeError, "torch dtypes"),
        ({"ulps": -1}, ValueError, "not negative"),
        ({"atol": math.nan}, ValueError, "finite"),
        ({"derivatives": 3}, ValueError, "0, 1 or 2"),
    ],
)
def test_bad_arguments_raise(options, error, words):
    with pytest.raises(error, match=words):
        check(F.relu, **{"reference": F.relu, **options})


@pytest.mark.parametrize(("ours", "status"), [(F.selu, 0), (F.elu, 1)])
def test_command_exit_status(ours, status, monkeypatch, capsys):
    monkeypatch.setattr(suite.Entry, "ours", property(lambda entry: partial(entry.call, ours)))
    assert main(["check", "--op", "selu"]) == status
    assert executor() in capsys.readouterr().out


def test_command_names_an_unknown_op(capsys):
    assert main(["check", "--op", "rleu"]) == 2
    assert "rleu" in capsys.readouterr().out


def test_a_missing_grad_fn_is_printed_once():
    report = kernels.check(lambda x: x.detach().relu(), F.relu, shapes="n", dtypes=[torch.float32])
    assert len(report.failures) > 1 and str(report).count("got no grad_fn") == 1
