"""`kernels.define`, as a reader uses it."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from op_table import BACKENDS, backend, close, exact, randn, value_and_gradients  # noqa: F401

import op_by_op as kernels

METAL = """
float blend(float x, float y, float share) { return share * x * x + x * y; }
float2 blend_backward(float grad, float x, float y, float share) {
  return float2(grad * (2 * share * x + y), grad * x);
}
"""
TRITON = None
if "triton" in BACKENDS:
    import triton
    import triton.language as tl  # noqa: F401 (the interpreter looks for it among a kernel's globals)

    @triton.jit
    def blend(x, y, share):
        return share * x * x + x * y

    @triton.jit
    def blend_backward(grad, x, y, share):
        return grad * (2 * share * x + y), grad * x

    @triton.jit
    def one_gradient(grad, x, y, share):
        return grad * x

    TRITON = blend, blend_backward

needs_triton = pytest.mark.skipif(TRITON is None, reason="needs Triton")


def reference(x, y, share=0.5):
    return share * x * x + x * y


def define(name="blend", **changes):
    options = {"triton": TRITON, "metal": METAL, "inputs": 2, "scalars": {"share": 0.5}}
    options["derivative"] = lambda x, y, share: (2 * share * x + y, x)
    return kernels.define(name, **options | changes)


@pytest.mark.usefixtures("backend")
def test_a_defined_op_keeps_the_contract():
    op, x, y = define(), randn(4, 3).t(), randn(4, seed=1)
    assert str(inspect.signature(op)) == "(input, other, share=0.5, *, inplace=False, out=None)"
    close(op(x, y, 2), reference(x, y, 2))
    close(op(other=y, input=x, share=2.0), reference(x, y, 2))
    close(op(x.clone(), y, inplace=True), reference(x, y))
    close(op(x, y, out=torch.empty_like(x)), reference(x, y))
    assert op(x.half(), y).dtype == torch.float32

    def curvature(f):
        return torch.func.hessian(lambda x, y: f(x, y).sum(), (0, 1))(x, y)

    close(curvature(op), curvature(reference))
    inputs = [x.requires_grad_(), y.requires_grad_()]
    expected = value_and_gradients(reference, exact(inputs))
    compiled = torch.compile(lambda x, y: op(x, y), fullgraph=True, backend="aot_eager")
    for function in (op, compiled, lambda x, y: op(x * 1, y, inplace=True)):
        close(value_and_gradients(function, inputs), expected, 1e-4)


def test_an_op_for_one_backend_says_so_on_the_other(backend):  # noqa: F811
    x, other = randn(5), "metal" if backend == "triton" else "triton"
    close(define(**{other: None})(x, x), reference(x, x))
    if other in BACKENDS:
        with pytest.raises(NotImplementedError, match=f"blend has no {backend} kernel"):
            define(**{backend: None})(x, x, inplace=True)
        assert torch.equal(x, randn(5))


@pytest.mark.usefixtures("backend")
def test_without_a_derivative_second_derivatives_raise():
    x = randn(5).requires_grad_()
    (gradient,) = torch.autograd.grad(define(derivative=None)(x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="`derivative`"):
        gradient.sum().backward()


@pytest.mark.skipif("metal" not in BACKENDS, reason="needs Metal")
def test_defining_a_name_again_replaces_nothing():
    first, second = define(), define(metal=METAL.replace("+ x * y", "- x * y"))
    with kernels.backend("metal"):
        x = randn(5)
        for op, sign in ((first, 1), (second, -1)):
            compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
            close([op(x, x), compiled(x, x)], [reference(x, sign * x)] * 2)
        with pytest.raises(SyntaxError, match="undeclared_name"):
            define(metal=METAL.replace("x * y", "undeclared_name"))(x, x)


MIX = define()  # The variable need not have the op's name.


def test_a_module_that_holds_an_op_is_pickled_and_copied():
    module = torch.nn.Identity()
    module.op = MIX
    assert copy.deepcopy(module).op is MIX and pickle.loads(pickle.dumps(module)).op is MIX
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).op)"
    options = {"input": pickle.dumps(module), "cwd": Path(__file__).parent}
    assert b"<op blend>" in subprocess.check_output([sys.executable, "-c", script], **options)
    with pytest.raises(pickle.PicklingError, match="assign it to a variable at the top level"):
        pickle.dumps(define())


@pytest.mark.usefixtures("backend")
def test_a_backward_that_returns_one_gradient_for_two_inputs():
    metal = METAL.replace("float2 ", "float ").replace("float2(grad * (2 * share * x + y), ", "(")
    op = define(metal=metal, triton=TRITON and (blend, one_gradient))
    x, y = randn(5).requires_grad_(), randn(5, seed=1).requires_grad_()
    with pytest.raises(Exception) as caught:
        op(x, y).sum().backward()
    error = caught.value
    while error.__cause__:  # Triton's compiler wraps it once for each caller.
        error = error.__cause__
    assert "one gradient for each input" in str(error)


@pytest.mark.skipif("metal" not in BACKENDS, reason="needs Metal")
@pytest.mark.parametrize("name", ["name", "op", "function"])
@pytest.mark.parametrize("scalar", ["backend", "args", "self", "name"])
def test_names_that_python_or_the_package_uses(name, scalar):
    op = define(name, metal=METAL.replace("blend", name), triton=None, scalars={scalar: 0.5})
    torch.compiler.reset()
    function = torch.compile(
        lambda x: op(x, x, **{scalar: 2.0}), fullgraph=True, backend="aot_eager"
    )
    with kernels.backend("metal"):
        x = randn(5)
        close([function(x), op(x, x, **{scalar: 2.0})], [reference(x, x, 2)] * 2)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"name": "my op"}, ValueError, "identifiers"),
        ({"scalars": {"2nd": 1.0}}, ValueError, "identifiers"),
        ({"scalars": {"out": 1.0}}, ValueError, "cannot define.*out"),
        ({"scalars": {"lambda": 1.0}}, ValueError, "cannot define.*identifiers"),
        ({"scalars": {"share": "half"}}, TypeError, "real number"),
        ({"scalars": dict.fromkeys("abcde", 0)}, ValueError, "at most four"),
        ({"triton": None, "metal": None}, ValueError, "or both"),
        ({"inputs": 4}, ValueError, "one to three"),
        ({"saves": "mask"}, ValueError, "saves must be"),
        ({"saves": "output"}, ValueError, "one input"),
        ({"piecewise_linear": True}, ValueError, "not both"),
        ({"dtypes": [torch.complex64]}, ValueError, "must be real"),
        ({"metal": b"bytes"}, TypeError, "source text"),
        ({"triton": (reference, reference)}, TypeError, "two @triton.jit"),
        ({"triton": pytest}, TypeError, "two @triton.jit"),
        pytest.param({"inputs": 1}, TypeError, "3 parameters and needs 2", marks=needs_triton),
    ],
)
def test_a_bad_definition(changes, error, words):
    with pytest.raises(error, match=words):
        define(**changes)


def test_a_bad_call():
    op, x = define(), randn(3)
    for error, words, call in [
        (TypeError, "other", lambda: op(x)),
        (TypeError, "too many", lambda: op(x, x, 1, 2)),
        (TypeError, "shares", lambda: op(x, x, shares=1)),
        (TypeError, "expected a Tensor", lambda: op(x, 1.0)),
        (ValueError, "not both", lambda: op(x, x, inplace=True, out=x)),
        (NotImplementedError, "int64", lambda: op(x.long(), x.long())),
    ]:
        with pytest.raises(error, match=words):
            call()
