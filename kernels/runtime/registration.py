"""Register an op with `torch.library`, as `torch.ops.op_by_op.<name>.<backend>`."""

import hashlib
import secrets
from typing import Any

import torch

from ..backends import triton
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
    # A loaded TorchScript file takes the first overload that fits, so the usable one comes first.
    for backend in BACKENDS if triton.INSTALLED else reversed(BACKENDS):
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
        if schema.mutated:
            autograd.refuse_to_differentiate_a_write(call, tensors)
        if schema.returns and (autograd.needs_graph(tensors) or private.in_forward_mode()):
            return schema.result(autograd.Differentiable.apply(call, *tensors))
        with private.below_autograd():
            return operator(*args)

    def without_lazy_bits(*args: Any) -> Any:
        # torch.compile cannot trace a mutating operator on a tensor with a conj or neg bit.
        call, tensors = prepared(args)
        plain = {id(t): t if t is None else t.resolve_conj().resolve_neg() for t in tensors}
        result = operator(*call.with_tensors(plain[id(t)] for t in tensors).args)
        for tensor in schema.tensors(call.args, schema.mutated):
            if plain[id(tensor)] is not tensor:
                tensor.copy_(plain[id(tensor)])
        return result

    _library.impl(overload, real, "CompositeExplicitAutograd")
    _library.impl(overload, differentiable, "Autograd")
    torch.library.register_fake(operator, fake, lib=_library)
    # The step before the launch deals with these, and makes fewer copies than the dispatcher.
    pass_on = torch.library.fallthrough_kernel
    _library.impl(overload, pass_on, "ZeroTensor")
    for bit in ("Conjugate", "Negative"):
        _library.impl(overload, without_lazy_bits if schema.mutated else pass_on, bit)
    return operator
