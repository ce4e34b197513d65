"""Register an op with `torch.library`, as `torch.ops.op_by_op.<name>.<backend>`."""

import hashlib
import secrets
from typing import Any

import torch

from . import autograd, private
from .choice import BACKENDS
from .definition import Call, Definition, allocate
from .launching import run

# A copy vendored under another name gets a namespace of its own, so that both can be loaded.
PACKAGE = __name__.rsplit(".", 2)[0]
NAMESPACE = "op_by_op" if PACKAGE == "op_by_op" else f"op_by_op_{PACKAGE.replace('.', '_')}"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_taken: set[str] = set()


def qualified(name: str, *identity: object) -> str:
    """Return `name` with a digest of `identity`, to set it apart from others of that name."""
    return f"{name}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"


def register(op: Definition, name: str) -> None:
    """Fill in `op.operators`, with one overload of the operator `name` for each backend."""
    if name in _taken:
        # A notebook's cell has run again. Compiled graphs may hold the first operator, so it stays.
        # The new name is random, so that a stored graph cannot meet another kernel under it.
        name = f"{name}_{secrets.token_hex(4)}"
    _taken.add(name)
    for backend in BACKENDS:
        op.operators[backend] = _register_overload(op, name, backend)


def _register_overload(op: Definition, name: str, backend: str) -> Any:
    schema, overload = op.schema, f"{name}.{backend}"
    _library.define(
        f"{overload}{schema}", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    operator = getattr(getattr(getattr(torch.ops, NAMESPACE), name), backend)

    def prepared(args: tuple[Any, ...]) -> tuple[Call, list[Any]]:
        # The dispatcher leaves out the last arguments if they have their default values.
        args = (*args, *(parameter.default for parameter in schema.parameters[len(args) :]))
        return Call(op, backend, args), schema.tensors(args)

    def real(*args: Any) -> Any:
        return schema.result(run(*prepared(args)))

    def fake(*args: Any) -> Any:
        return schema.result(allocate(*prepared(args)))

    def differentiable(*args: Any) -> Any:
        # An exported graph calls the operator without passing through `autograd.apply`.
        call, tensors = prepared(args)
        wanted = autograd.needs_graph(tensors) or private.in_forward_mode()
        if wanted and schema.returns:
            return schema.result(autograd.Differentiable.apply(call, *tensors))
        with private.below_autograd():
            return operator(*args)

    _library.impl(overload, real, "CompositeExplicitAutograd")
    _library.impl(overload, differentiable, "Autograd")
    torch.library.register_fake(operator, fake, lib=_library)
    for lazy in ("Conjugate", "Negative", "ZeroTensor"):  # Or the dispatcher would copy these.
        _library.impl(overload, torch.library.fallthrough_kernel, lazy)
    return operator
