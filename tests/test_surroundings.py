"""The ops among PyTorch's other machinery: subclasses, tracers, checkpoints, FSDP and forks."""

import io
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_table import (  # noqa: F401
    BACKENDS,
    REPRESENTATIVES,
    backend,
    cases,
    close,
    every_case,
    exact,
    launched,
    randn,
    value_and_gradients,
    weighed,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import op_by_op as kernels
from op_by_op.backends import triton as triton_backend


class Tagged(torch.Tensor):
    pass


@every_case
def test_a_subclass_comes_back_as_that_subclass(case):
    inputs = case.inputs(grad=True)
    result = value_and_gradients(lambda x, *rest: case.ours(x.as_subclass(Tagged), *rest), inputs)
    assert type(result[0]) is Tagged
    close(result, value_and_gradients(case.twin, exact(inputs)))


def test_a_subclass_sees_the_public_function_and_may_replace_it():
    class Replacing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, kwargs

    x = randn(3)
    assert kernels.elu(x.as_subclass(Replacing), alpha=2.0) == (kernels.elu, {"alpha": 2.0})
    assert kernels.clamp(x, max=x.as_subclass(Replacing))[0] is kernels.clamp


def test_a_subclass_under_compile():
    torch.compiler.reset()
    x = randn(3, 4)
    y = torch.compile(lambda x: kernels.relu(x), backend="eager")(x.as_subclass(Tagged))
    assert type(y) is Tagged
    close(y, x.relu())


def test_symbolic_trace_records_each_op_as_one_node():
    def function(x, weight, target):
        x = kernels.layer_norm(kernels.relu(x), x.shape[-1:], weight)
        x = kernels.clamp(kernels.softmax(x, 0), max=weight) + kernels.leaky_relu(x, 0.3)
        return kernels.cross_entropy(x, target, label_smoothing=0.1)

    traced = torch.fx.symbolic_trace(function)
    names = "relu", "layer_norm", "softmax", "clamp", "leaky_relu", "cross_entropy"
    assert {getattr(kernels, name) for name in names} <= {n.target for n in traced.graph.nodes}
    inputs = [randn(3, 4, seed=seed).requires_grad_() for seed in range(3)]
    inputs[1] = randn(4).requires_grad_()
    close(value_and_gradients(traced, inputs), value_and_gradients(function, inputs), 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@every_case
def test_a_jit_trace_with_gradients_is_saved_and_loaded(case):
    file = io.BytesIO()
    traced = torch.jit.trace(lambda *x: case.ours(*x), case.inputs(grad=True), check_trace=False)
    torch.jit.save(traced, file)
    file.seek(0)
    inputs = case.inputs(seed=1, grad=True)
    close(
        value_and_gradients(torch.jit.load(file), inputs),
        value_and_gradients(case.twin, exact(inputs)),
    )


@pytest.mark.usefixtures("backend")
@pytest.mark.skipif(kernels.device().type == "mps", reason="PyTorch cannot resize this storage")
@pytest.mark.parametrize("left", [0, 8], ids=["freed", "shrunk"])
def test_a_weight_without_its_storage_is_refused(left):
    x, weight = randn(3, 4), torch.nn.Parameter(randn(4))
    calls = [
        lambda: kernels.rms_norm(x, (4,), weight),
        lambda: kernels.swiglu(x, weight),
        lambda: kernels.clamp_(x, min=weight.detach()),
        lambda: kernels.relu(weight.detach(), inplace=True),
        lambda: kernels.sgn(x[0], out=weight.detach()),
        lambda: kernels.copy_(x, weight.detach()),
    ]
    for call in calls * 3:  # The third call of a kind is replayed on a GPU.
        call()
    y = calls[0]()
    weight.untyped_storage().resize_(left)
    for call in [*calls, y.sum().backward]:
        with pytest.raises(RuntimeError, match=r"storage has \d+\. It was freed|out of bounds"):
            call()


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_recomputes_on_the_backend_that_ran_forward(name, reentrant):
    def layers(x):
        return kernels.softmax(kernels.silu(x), 0)

    with kernels.backend(name):
        x, incoming = randn(3, 4).requires_grad_(), randn(3, 4, seed=1)
        y = checkpoint(layers, x, use_reentrant=reentrant)
        (expected,) = torch.autograd.grad(layers(x), x, incoming)
    # Backward runs outside any block, and then inside the other backend's.
    with launched() as backends:
        y.backward(incoming, retain_graph=True)
        with kernels.backend(BACKENDS[BACKENDS.index(name) - 1]):
            y.backward(incoming)
    assert backends == [name] * 8
    close(x.grad, 2 * expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.skipif(
    "triton" not in BACKENDS or triton_backend.DEVICE != "cpu", reason="needs the interpreter"
)
def test_a_loaders_worker_calls_an_op_while_the_parent_is_in_the_interpreter():
    inside, rows, long = threading.Event(), randn(2, 40), randn(2**20)

    def busy():
        while not finished.is_set():
            inside.set()
            kernels.gelu(long)

    finished, fork = threading.Event(), multiprocessing.get_context("fork")
    options = {"num_workers": 1, "multiprocessing_context": fork, "timeout": 60}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(busy)
        try:
            inside.wait()
            finished.wait(0.2)
            results = list(DataLoader(rows, batch_size=None, collate_fn=kernels.relu, **options))
        finally:
            finished.set()
        running.result()
    close(torch.stack(results), rows.relu())
