"""`kernels.fuse` on plain torch.nn layers, and on modules that users register."""

import copy
import io
from functools import wraps

import pytest
import torch
from op_table import backend, close, launched, randn, weighed  # noqa: F401
from torch import nn

import op_by_op as kernels
from op_by_op.models import fusing


def indices():
    return torch.tensor([1, 0, 3, 3], device=kernels.device())


LAYERS = {
    "rms_norm": (lambda: nn.RMSNorm((4, 6)), lambda: [randn(3, 4, 6)]),
    "layer_norm": (lambda: nn.LayerNorm(6, eps=0.1, bias=False), lambda: [randn(4, 6)]),
    "embedding": (lambda: nn.Embedding(5, 6, 1, scale_grad_by_freq=True), lambda: [indices()]),
    "softmax": (lambda: nn.Softmax(0), lambda: [randn(4, 6)]),
    "log_softmax": (lambda: nn.LogSoftmax(-1), lambda: [randn(4, 6)]),
    "glu": (lambda: nn.GLU(0), lambda: [randn(4, 6)]),
    "huber_loss": (lambda: nn.HuberLoss("sum", 0.5), lambda: [randn(4), randn(4, seed=1)]),
    "cross_entropy": (
        lambda: nn.CrossEntropyLoss(torch.arange(1.0, 7), ignore_index=0, label_smoothing=0.1),
        lambda: [randn(4, 6), indices()],
    ),
}


def outcome(layer, inputs):
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    y = layer(*inputs)
    leaves = [t for t in (*inputs, *layer.parameters()) if t.requires_grad]
    return y, torch.autograd.grad(weighed(y), leaves)


def launches(function, *args, **kwargs):
    with launched() as names:
        function(*args, **kwargs)
    return len(names)


@pytest.fixture
def norm():
    return nn.LayerNorm(6, device=kernels.device())


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("op", LAYERS)
def test_a_layer_runs_our_kernel_until_it_is_undone(op):
    make, inputs = LAYERS[op]
    layer = make().to(kernels.device())
    expected, attributes = outcome(layer, inputs()), set(vars(layer))
    report = kernels.fuse(layer)
    assert (report.swapped, report.left) == ({"": op}, {})
    close(outcome(layer, inputs()), expected)
    assert launches(layer, *inputs())
    report.undo()
    report.undo()
    assert not launches(layer, *inputs()) and set(vars(layer)) == attributes


@pytest.mark.usefixtures("backend")
def test_dropout_is_ours_and_follows_the_mode():
    layer, x = nn.Dropout(0.25), randn(64)
    assert kernels.fuse(layer).swapped == {"": "dropout"}
    torch.manual_seed(3)
    dropped = layer(x)
    torch.manual_seed(3)
    assert torch.equal(dropped, kernels.dropout(x, 0.25)) and torch.equal(layer.eval()(x), x)


def test_only_a_misaligned_linear_is_swapped_and_only_for_many_narrow_rows():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 257)).to(kernels.device())
    x, twin = randn(128, 256), copy.deepcopy(model)
    report = kernels.fuse(model)
    assert report.swapped == {"1": "linear"} and "cuBLAS" in report.left["0"]
    assert not launches(model, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert launches(model, x) and not launches(model, x[:8])
        close(model(x), twin(x), 2**-7)


class Scaled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (nn.GELU, "lone activation"),
        (lambda: nn.Conv2d(1, 1, 1), "convolution"),
        (lambda: nn.Embedding(3, 2, sparse=True), "sparse"),
        (lambda: nn.Embedding(3, 2, max_norm=1.0), "max_norm"),
        (nn.Softmax, "no dim"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2)), "parametrized"),
        (lambda: Scaled(4), "overrides"),
    ],
)
def test_a_layer_that_is_left_has_its_reason(make, reason):
    report = kernels.fuse(nn.Sequential(make()))
    assert not report.swapped and reason in report.left["0"] and reason in repr(report)


def test_a_class_that_was_changed_fails_the_comparison(norm, monkeypatch):
    stock = nn.LayerNorm.forward
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: stock(self, x) * 1.001)
    assert "changes result 0 by 0.001" in kernels.fuse(norm).left[""]


def test_ops_chooses_and_a_second_call_adds(norm):
    model = nn.Sequential(norm, nn.Softmax(-1))
    first, second = kernels.fuse(model, ["softmax"]), kernels.fuse(model)
    assert (first.swapped, second.swapped) == ({"1": "softmax"}, {"0": "layer_norm"})
    assert second.left == {"1": "it is swapped already"}
    second.undo()
    assert launches(model, randn(2, 6)) == 1


def test_bad_arguments(norm):
    with pytest.raises(TypeError, match=r"nn\.Module, not dict"):
        kernels.fuse({})
    with pytest.raises(TypeError, match="list of names"):
        kernels.fuse(norm, "rope")
    with pytest.raises(ValueError, match=r"no swap for \['norm'\].*layer_norm"):
        kernels.fuse(norm, ["layer_norm", "norm"])
    with pytest.raises(TypeError, match="subclass of nn"):
        kernels.register_swap(norm, lambda module: None)
    with pytest.raises(TypeError, match="example"):
        kernels.register_swap(nn.Tanh, torch.ones(2))
    assert "forward" not in vars(norm)


def test_a_later_change_of_class_is_honoured(norm, monkeypatch):
    kernels.fuse(norm)
    x, compiled = randn(2, 6), torch.compile(lambda x: norm(x), fullgraph=True, backend="eager")
    expected = norm(x)
    norm.__class__ = type("Sharded", (nn.LayerNorm,), {})
    assert launches(norm, x) == launches(compiled, x) == 1
    norm.__class__ = Scaled
    close((norm(x), compiled(x)), (2 * expected, 2 * expected))
    norm.__class__ = nn.LayerNorm
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x)
    assert norm(x) is x


def test_the_input_may_come_by_keyword(norm):
    kernels.fuse(norm)
    assert launches(norm, input=randn(2, 6)) == 1


def test_it_leaves_no_trace_and_ignores_its_surroundings():
    model, seen = nn.Sequential(nn.LayerNorm(6), nn.Dropout(), nn.Embedding(4, 6)), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    model.eval()
    where = kernels.device()

    def draws():
        return torch.rand(2).tolist(), torch.rand(2, device=where).tolist()

    torch.manual_seed(0)
    expected = draws()
    torch.manual_seed(0)
    with torch.inference_mode(), torch.device("meta"), torch.autocast(where.type, torch.bfloat16):
        assert len(kernels.fuse(model).swapped) == 3
    assert draws() == expected and not seen and not model[1].training
    assert all(p.grad is None for p in model.parameters())


def test_a_deep_copy_is_swapped_and_has_its_own_weights(norm):
    report, x = kernels.fuse(norm), randn(2, 6)
    twin = copy.deepcopy(norm)
    report.undo()
    nn.init.zeros_(twin.weight)
    assert launches(twin, x) == 1 and not twin(x).any() and norm(x).any()


def test_a_pickle_comes_back_stock_and_can_be_fused(norm):
    kernels.fuse(norm)
    file, x = io.BytesIO(), randn(2, 6)
    torch.save(norm, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not launches(loaded, x)
    close(loaded(x), norm(x))
    assert kernels.fuse(loaded).swapped and launches(loaded, x) == 1


def wrap(module):
    inner = module.forward
    module.forward = wraps(inner)(lambda x: inner(x) + 1)


def test_a_wrapper_stays_whether_it_comes_before_or_after(norm):
    later, x = copy.deepcopy(norm), randn(2, 6)
    wrap(norm)
    assert "wrapped" in kernels.fuse(norm).left[""]
    report = kernels.fuse(later)
    wrap(later)
    assert launches(later, x) == 1
    report.undo()
    assert not launches(later, x) and torch.equal(later(x), norm(x))


def test_the_compiler_sees_a_swap_and_its_undoing(norm):
    model, x = nn.Sequential(norm), randn(2, 6)
    report = kernels.fuse(model)
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend="aot_eager")
    assert launches(compiled, x) == 1
    report.undo()
    assert not launches(compiled, x)


def test_meta_tensors_take_the_modules_own_code():
    layer = nn.LayerNorm(6, device="meta")
    assert kernels.fuse(layer).swapped and layer(torch.empty(2, 6, device="meta")).shape == (2, 6)


@pytest.mark.skipif(kernels.device().type == "cpu", reason="needs a GPU")
def test_on_another_device_it_warns_and_runs_the_modules_own_code():
    layer = nn.LayerNorm(6)
    kernels.fuse(layer)
    with pytest.warns(UserWarning, match="modules on cpu run their own code"):
        assert not launches(layer, torch.randn(2, 6))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, shift):
        self.calls += 1
        gate, up = self.project(x).chunk(2, -1)
        return gate * gate.sigmoid() * up + shift


def gate(module, x, shift):
    module.calls += 1
    return kernels.swiglu(*module.project(x).chunk(2, -1)) + shift


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(fusing, "_registered", {})
    return kernels.register_swap(Gate, lambda module: (torch.randn(3, 6), 0.5))


def test_a_users_swap(register):
    register(gate)
    module = Gate().to(kernels.device())
    expected = module(randn(2, 6), 1)
    assert kernels.fuse(module, ["gate"]).swapped == {"": "gate"} and module.calls == 1
    assert launches(module, randn(2, 6), shift=1) == 1
    close(module(randn(2, 6), 1), expected)


@pytest.mark.parametrize(
    ("wrong", "says"),
    [
        (lambda m, x, shift: gate(m, x, 0), "changes result 0"),
        (lambda m, x, shift: gate(m, x.detach(), shift), "changes the gradient of input 0"),
        (lambda m, x, shift: gate(m, x, shift) + 0 * gate(m, x, 0), "changes the buffer calls"),
        (lambda m, x, shift: gate(m, x, torch.nan), "by nan"),
        (lambda m, x, shift: gate(m, x, shift).half(), "float16"),
        (lambda m, x, shift: gate(m, x, shift if m.training else 0), "changes result 0"),
        (lambda m, x, shift: None, "does not return the same tensors"),
        (lambda m, x: x, "the swap raises TypeError"),
    ],
)
def test_a_users_wrong_swap_is_left(register, wrong, says):
    register(wrong)
    assert says in kernels.fuse(Gate()).left[""]


def test_an_error_in_an_example_leaves_the_model_as_it_was(register, norm):
    kernels.register_swap(Gate, lambda module: module.missing)(gate)
    with pytest.raises(AttributeError, match="missing"):
        kernels.fuse(nn.Sequential(norm, Gate()))
    assert "forward" not in vars(norm)
