"""The decorator that makes an op's Python function safe under `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .choice import choosing, chosen
from .private import guard_scalar

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Hide `function` from Dynamo, which would drop its forward-mode and vmap rules.

    AOTAutograd still traces through it, down to the registered operators.
    """

    @torch.compiler.allow_in_graph
    def opaque(backend: str | None, /, *args: Any, **kwargs: Any) -> R:
        with choosing(backend):
            return function(*args, **kwargs)

    @wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_dynamo_compiling():
            return function(*args, **kwargs)
        # Reading the backend and the scalars here makes Dynamo recompile when they change.
        named = {name: _constant(value) for name, value in kwargs.items()}
        return opaque(chosen.name, *[_constant(value) for value in args], **named)

    # Dynamo counts recompilations per code object, so each op needs one of its own.
    op.__code__ = op.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    opaque.__name__ = opaque.__qualname__ = f"op_by_op_{function.__name__}"
    return op


def _constant(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, float) else value
