"""What `kernels.op` says about a wrong definition, and how it names operators."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import List, Optional  # noqa: UP035

import pytest
import torch
from op_table import BACKENDS, backend, close, randn  # noqa: F401
from torch import Tensor

import op_by_op as kernels


def function(signature, body="pass", name="f"):
    namespace = {"Tensor": Tensor, "torch": torch, "__name__": __name__}
    exec(f"def {name}{signature}: {body}", namespace)
    return namespace[name]


def copying(signature="(x: Tensor, scale: float = 1.0) -> Tensor", body="return x.clone()", **kw):
    """Return an op whose launch leaves the outputs as they were allocated."""
    op = kernels.op(function(signature, body), **kw)
    op.triton(op.metal(lambda *args: None))
    return op


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("(x) -> Tensor", "`x` must be annotated as Tensor, int"),
        ("(x: Tensor, y: dict) -> Tensor", "`y: dict` must be annotated"),
        ("(x: Tensor, y: [int]) -> Tensor", "`y: .*` must be annotated"),
        ("(x: Tensor, y: list) -> Tensor", "`y: list` must be annotated"),
        ("(x: Tensor, y: list[str]) -> Tensor", "must be annotated"),
        ("(x: Tensor, y: Tensor | float) -> Tensor", "must be annotated"),
        ("(x: Tensor, y: list[Tensor] | None) -> Tensor", "but a list of tensors"),
        ("(*xs: Tensor) -> Tensor", "Take a list"),
        ("(x: Tensor, **options: int) -> Tensor", "name each parameter"),
        ("(n: int) -> Tensor", "at least one parameter as a Tensor"),
        ("(x: Tensor | None) -> Tensor", "at least one parameter as a Tensor"),
        ("(x: Tensor, bias: Tensor = None) -> Tensor", r"bias.*default.*\| None"),
        ("(x: Tensor, n: int = 0.5) -> Tensor", "`n: int = 0.5`.*default"),
        ("(x: Tensor)", "annotate its result"),
        ("(x: Tensor) -> float", "annotate its result"),
        ("(x: Tensor) -> tuple[Tensor, ...]", "annotate its result"),
        ("(x: Tensor) -> tuple[Tensor, int]", "annotate its result"),
        ("(x: Tensor) -> None", "returns nothing.*mutates="),
    ],
)
def test_a_wrong_signature(signature, words):
    with pytest.raises(TypeError, match=f"cannot define 'f': .*{words}"):
        kernels.op(function(signature))


@pytest.mark.parametrize(
    ("parameter", "options", "words"),
    [
        ("n", {"mutates": ["y"]}, "mutates names 'y', but the tensor parameters are x"),
        ("n", {"batched": ["n"]}, "batched names 'n', but the tensor parameters are x"),
        ("n", {"auxiliary": 2}, "must leave at least one"),
        ("n", {"auxiliary": -1}, "counts the last outputs"),
        ("n", {"autocast": torch.float16}, 'must be "float32", "lower" or None'),
        ("needs_grad", {}, "no parameter may be called needs_grad"),
        ("größe", {}, "ASCII"),
    ],
)
def test_a_wrong_option_or_name(parameter, options, words):
    with pytest.raises(ValueError, match=f"cannot define 'f': .*{words}"):
        kernels.op(**options)(function(f"(x: Tensor, {parameter}: int) -> tuple[Tensor, Tensor]"))


def test_an_op_that_mutates_cannot_return_a_list():
    with pytest.raises(TypeError, match=r"both mutates and returns a list\. Return a tuple"):
        kernels.op(function("(x: Tensor) -> list[Tensor]"), mutates=["x"])


def test_an_option_given_by_position():
    with pytest.raises(TypeError, match=r"decorates a function.*Name each option"):
        kernels.op(["x"])


@pytest.mark.parametrize(
    ("part", "rule", "words"),
    [
        ("triton", lambda x, scale: None, r"must take \(out, x, scale\), but takes \(x, scale\)"),
        ("metal", lambda x, out, scale: None, r"must take \(out, x, scale\)"),
        ("metal", "kernel void f() {}", "not a kernel or its source"),
        ("save", lambda out: None, r"must take \(out, x, scale\)"),
        ("backward", lambda grad: None, r"must take \(saved, grad\)"),
        ("backward", lambda grad, saved: None, r"must take \(saved, grad\)"),
        ("formula", lambda out, x, scale: None, r"must take \(x, scale\)"),
    ],
)
def test_a_wrong_part(part, rule, words):
    with pytest.raises(TypeError, match=f"cannot define f.{part}: .*{words}"):
        getattr(copying(), part)(rule)


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
def test_a_kernel_in_place_of_its_launch():
    import triton

    @triton.jit
    def kernel(out, x, scale):
        pass

    with pytest.raises(TypeError, match="the Python code that starts the kernels"):
        copying().triton(kernel)


def test_a_derivative_for_an_op_that_returns_nothing():
    with pytest.raises(TypeError, match="returns nothing has no derivative"):
        copying("(x: Tensor) -> None", mutates=["x"]).backward(lambda saved: None)


@pytest.mark.parametrize(
    ("returns", "body", "error", "words"),
    [
        ("Tensor", "pass", TypeError, "returned None. It must allocate its outputs"),
        ("tuple[Tensor, Tensor]", "return x + 1", TypeError, "is annotated to return"),
        ("tuple[Tensor, Tensor]", "return x + 1, 2", TypeError, "is annotated to return"),
        ("tuple[Tensor, Tensor]", "return (x + 1,)", TypeError, "is annotated to return"),
        ("Tensor", "return x", RuntimeError, "one of its arguments.*`mutates`"),
        ("Tensor", "return x[1:]", RuntimeError, "one of its arguments.*`mutates`"),
        ("Tensor", "return x.detach()", RuntimeError, "one of its arguments.*`mutates`"),
        ("tuple[Tensor, Tensor]", "return (x + 1).chunk(2)", RuntimeError, "Allocate each"),
        ("Tensor", "return torch.empty(2, device='meta')", RuntimeError, "on meta.*new_empty"),
    ],
)
def test_a_wrong_allocation(returns, body, error, words):
    with pytest.raises(error, match=f"f .*{words}"):
        copying(f"(x: Tensor) -> {returns}", body)(randn(2))


def test_a_launch_that_is_missing_or_returns_its_result(backend):  # noqa: F811
    op = kernels.op(function("(x: Tensor) -> Tensor", "return torch.empty_like(x)"))
    with pytest.raises(NotImplementedError, match=f"f has no {backend} kernel"):
        op(randn(2))
    getattr(op, backend)(lambda out, x: 2 * x)
    with pytest.raises(TypeError, match=f"f.{backend} returned a new tensor.*write"):
        op(randn(2))


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        ({}, NotImplementedError, "@f.backward.*@f.formula"),
        ({"backward": lambda saved, grad: (grad, None)}, TypeError, r"each tensor parameter \(x\)"),
        ({"backward": lambda saved, grad: 1.0}, TypeError, "a gradient, or None"),
        ({"backward": lambda saved, grad: saved.out}, AttributeError, "'out' was not saved"),
        ({"backward": lambda *_: None, "save": lambda out, *_: out}, TypeError, "return a dict"),
        ({"formula": lambda x, scale: None}, TypeError, "formula must return"),
    ],
)
def test_a_wrong_derivative(parts, error, words):
    op = copying()
    for part, rule in parts.items():
        getattr(op, part)(rule)
    with pytest.raises(error, match=words):
        op(randn(2).requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    "gradients", [lambda g: (g, [g]), lambda g: ([g], [g, g]), lambda g: [g] * 3]
)
def test_gradients_that_do_not_match_the_lists(gradients):
    op = copying("(xs: list[Tensor], ys: list[Tensor]) -> Tensor", "return xs[0].clone()")
    op.backward(lambda saved, grad: gradients(grad))
    x = randn(2).requires_grad_()
    with pytest.raises(TypeError, match=r"\(xs, ys\).*a list for a list"):
        op([x, x], [x]).sum().backward()


def test_the_op_looks_like_the_function_and_takes_every_spelling_of_an_annotation():
    def spelled(x: "Tensor", ys: List[Tensor], z: Optional[Tensor] = None) -> "Tensor":  # noqa: UP006, UP045
        """Its docstring."""

    op = kernels.op(spelled)
    assert (op.__name__, op.__doc__) == ("spelled", "Its docstring.")
    assert inspect.signature(op) == inspect.signature(spelled)
    assert str(op.operator()._schema).endswith("(Tensor x, Tensor[] ys, Tensor? z=None) -> Tensor")


def test_defining_a_name_again_leaves_earlier_handles_their_kernels():
    def cell(factor):
        op = kernels.op(function("(x: Tensor) -> Tensor", "return torch.empty_like(x)", "rerun"))
        op.triton(op.metal(lambda out, x: out.copy_(factor * x)))
        op.backward(lambda saved, grad: op(grad))
        return op, torch.compile(op, fullgraph=True, backend="aot_eager")

    x = randn(3).requires_grad_()
    first = cell(2)
    close(first[1](x), 2 * x)
    second = cell(3)
    caller = torch.compile(lambda op, x: op(x), fullgraph=True, backend="aot_eager")
    for (op, compiled), factor in [(second, 3), (first, 2)]:
        for y in (op(x), compiled(x), caller(op, x), op.operator()(x)):
            close((y, *torch.autograd.grad(y, x, x)), (factor * x, factor * x))


NAMES = """
import sys, torch
from torch.fx.experimental.proxy_tensor import make_fx
import op_by_op as kernels

class First:
    def twice(x: torch.Tensor) -> torch.Tensor: ...
class Second:
    def twice(x: torch.Tensor) -> torch.Tensor: ...

def defined(factor):
    source = f"float elu(float x) {{ return {factor} * x; }}"
    op = kernels.define("elu", metal=source + "float elu_backward(float g, float x) { return g; }")
    graph = make_fx(lambda x: op(x))(torch.empty(2, device="meta"))
    return [node.target for node in graph.graph.nodes if node.op == "call_function"][0]

makers = [
    lambda: kernels.op(First.twice).operator(),
    lambda: kernels.op(Second.twice).operator(),
    lambda: defined(2),
    lambda: defined(3),
]
step = int(sys.argv[1])
print(*[make() for make in makers[::step]][::step])
"""


def test_operator_names_do_not_depend_on_the_order_of_definition():
    root = Path(__file__).parents[1]
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", NAMES, step], text=True, cwd=root).split()
        for step in ("1", "-1")
    )
    assert forwards == backwards
    assert len(set(forwards)) == 4
    assert all(re.fullmatch(r"op_by_op\.(twice|elu)_\w{8}\.\w+", name) for name in forwards)
