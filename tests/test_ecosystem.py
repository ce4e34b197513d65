"""What the rest of PyTorch expects of an op: autograd's bookkeeping, autocast, meta tensors."""

import threading
from functools import partial

import pytest
import torch
from family_marks import each_row
from op_table import (  # noqa: F401
    TWINS,
    Recorder,
    backend,
    cases,
    close,
    every_case,
    exact,
    labels,
    launched,
    randn,
    value_and_gradients,
    weighed,
)
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import op_by_op as kernels
from op_by_op.runtime.choice import chosen, executor

pytestmark = pytest.mark.usefixtures("backend")

in_place = each_row("write", "in_place")


def described(tensors):
    return [(t.shape, t.stride(), t.dtype) for t in tensors]


@every_case
def test_meta_tensors_describe_the_real_result(case):
    real = case.inputs(grad=True)
    meta = [x.detach().to("meta").requires_grad_() for x in real]
    (y, gradients), (like, likes) = (value_and_gradients(case.ours, x) for x in (real, meta))
    assert like.is_meta
    assert described([like, *likes]) == described([y, *gradients])


@every_case
def test_autocast_gives_pytorchs_dtypes(case):
    inputs = case.inputs(
        dtype=torch.float32 if "complex" in case.name else torch.bfloat16, grad=True
    )
    with torch.autocast(kernels.device().type, torch.bfloat16):
        y, expected = case.ours(*inputs), case.call(TWINS, *inputs)
    assert y.dtype == expected.dtype
    y.sum().backward()
    assert described([x.grad for x in inputs]) == described(inputs)


@every_case
def test_inference_mode(case):
    with torch.inference_mode():
        inputs = case.inputs()
        close(case.ours(*inputs), case.twin(*exact(inputs)))


@cases("relu_", "clamp_mask", "hardswish_view_", "swiglu", "layer_norm", "cross_entropy")
def test_checkpointing_and_offloading(case, backend):  # noqa: F811
    def ours(*inputs):
        with kernels.backend(backend):  # A GPU's recomputation runs on another thread.
            return case.ours(*inputs)

    def offloaded(*inputs):
        with torch.autograd.graph.save_on_cpu():
            return ours(*inputs)

    expected = value_and_gradients(case.twin, exact(case.inputs(grad=True)))
    for function in (
        lambda *inputs: checkpoint(ours, *inputs, use_reentrant=False),
        lambda *inputs: checkpoint(ours, *inputs, use_reentrant=True),
        offloaded,
    ):
        inputs = case.inputs(grad=True)
        y = function(*inputs)
        weighed(y).backward()
        close((y, [x.grad for x in inputs]), expected)


@every_case
def test_backward_runs_on_the_backend_that_ran_forward(case, backend):  # noqa: F811
    loss = weighed(case.ours(*case.inputs(grad=True)))
    other = next((name for name in kernels.available_backends() if name != backend), backend)
    with kernels.backend(other), launched() as backends:
        loss.backward()
    assert set(backends) <= {backend}
    assert backends or case.name in ("copy_", "contiguous", "sgn")  # These have nothing to launch.


def test_the_choice_of_backend_ends_with_its_block_and_its_thread(backend):  # noqa: F811
    seen = []
    thread = threading.Thread(target=lambda: seen.append(chosen.name))
    thread.start()
    thread.join()
    with pytest.raises(ZeroDivisionError), kernels.backend(kernels.available_backends()[0]):
        raise ZeroDivisionError
    assert (seen, chosen.name) == ([None], backend)


@every_case
def test_a_zero_gradient_without_storage(case):
    inputs = case.inputs(grad=True)
    gradients = torch.autograd.grad(torch.sgn(case.ours(*inputs)).sum(), inputs)
    close([g.clone() for g in gradients], [torch.zeros_like(x) for x in inputs], 0)


@in_place
def test_writing_in_place_is_noticed(write):
    x = randn(3, 4)
    for target in (x, x[1:]):
        version = x._version
        assert write(kernels, target) is target
        assert x._version > version
    saved = randn(3, 4).requires_grad_().exp()
    with torch.no_grad():
        write(kernels, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@in_place
def test_writing_to_a_view_rewrites_the_history_of_its_base(write):
    def function(m, x):
        y = x * 1
        earlier_view = y[0]
        write(m, y.t()[1:3])
        return y + earlier_view

    x = randn(3, 4).requires_grad_()
    expected = value_and_gradients(lambda x: function(TWINS, x), exact([x]))
    close(value_and_gradients(lambda x: function(kernels, x), [x]), expected)


@in_place
def test_what_autograd_forbids_is_refused_before_writing(write):
    leaf = randn(3, 4).requires_grad_()
    with torch.inference_mode():
        inferred = leaf.clone()
    for target, cause in [
        (leaf, "leaf Variable"),
        (leaf[1:], "view of a leaf"),
        ((leaf * 1).unbind()[0], "multiple views"),
        (inferred, "inference tensor"),
    ]:
        before = target.detach().clone()
        with pytest.raises(RuntimeError, match=cause):
            write(kernels, target)
        assert torch.equal(target, before)


def test_a_plain_destination_joins_the_graph():
    def function(m, source):
        buffer = source.new_zeros(2, 4)
        m.copy_(buffer[0], source)
        m.clamp_min_(buffer[1], source)
        return buffer

    x = randn(4).requires_grad_()
    expected = value_and_gradients(lambda x: function(TWINS, x), exact([x]))
    close(value_and_gradients(lambda x: function(kernels, x), [x]), expected)


@each_row("call", "out")
def test_out(call):
    write = partial(call, kernels)
    x, out = randn(3, 4), randn(4, 3).t()
    expected, version = write(x, None), out._version
    assert write(x, out) is out
    assert out._version > version
    assert torch.equal(out, expected)
    assert torch.equal(write(x, x.new_empty(0)), expected)
    with pytest.warns(UserWarning, match="resized"):
        assert torch.equal(write(x, x.new_empty(5)), expected)
    assert write(x.to("meta"), torch.empty(0, device="meta")).shape == x.shape
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        write(x.requires_grad_(), out)


def test_a_saved_input_that_changed_is_noticed():
    x = randn(5).requires_grad_() * 1
    y = kernels.silu(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


ALLOCATIONS_AND_VIEWS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("promote_types", "alias", "detach"),
    *(
        "as_strided",
        "expand",
        "select",
        "slice",
        "t",
        "tensor_split",
        "transpose",
        "unsqueeze",
        "view",
    ),
}


@cases(
    *("relu", "contiguous", "clamp_sliced", "softshrink", "hardswish", "elu", "glu", "gelu"),
    *("huber_mean", "huber_none", "softmax", "log_softmax", "rms_norm", "layer_norm"),
    "cross_entropy",
)
def test_pytorch_neither_copies_nor_computes(case):
    inputs = [randn(*x.shape, 2)[..., 1].requires_grad_() for x in case.inputs()]
    call = case.ours
    if case.name == "cross_entropy":
        call = partial(kernels.cross_entropy, target=labels(inputs[0]))
    incoming = randn(*call(*inputs).shape, 2)[..., 1]
    # A dispatch mode would change the route that a call takes, and the profiler does not.
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        y = call(*inputs)
        if case.name != "clamp_sliced":  # PyTorch's own slice has a backward that copies.
            torch.autograd.grad(y, inputs, incoming)
    called = {event.name[6:] for event in trace.events() if event.name.startswith("aten::")}
    assert called & {"empty", "empty_strided"}
    # Triton's interpreter moves each argument's storage to the host and back, with set_ and copy_.
    moves = {"set_", "copy_", "to", "_to_copy"} if executor() == "Triton interpreter" else set()
    assert called <= ALLOCATIONS_AND_VIEWS | moves
