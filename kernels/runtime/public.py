"""The decorator through which an op's Python function meets `torch.compile` and subclasses."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from .choice import choosing, chosen
from .private import specialize_float
from .schema import flattened

P = ParamSpec("P")
R = TypeVar("R")

# A mode may see a call on these, but they themselves never ask to.
_NO_OVERRIDE = (None, torch.nn.Parameter.__torch_function__)


def public(
    function: Callable[P, R], lists: bool = False, present: Callable[[Any], Any] | None = None
) -> Callable[P, R]:
    """Hide `function` from Dynamo, which would drop its forward-mode and vmap rules.

    AOTAutograd still traces through it, down to the registered operators. An argument that has a
    `__torch_function__`, such as a subclass or an FX proxy, gets the call first. `lists` says to
    look inside lists for those, and `present` turns the result into what the user is given.
    """

    @torch.compiler.allow_in_graph
    def opaque(backend: str | None, /, *args: Any, **kwargs: Any) -> R:
        named = {name: specialize_float(value) for name, value in kwargs.items()}
        with choosing(backend):
            return function(*map(specialize_float, args), **named)

    @wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            # Reading the backend here makes Dynamo recompile when it changes.
            named = {name: _as_number(value) for name, value in kwargs.items()}
            return opaque(chosen.name, *[_as_number(value) for value in args], **named)
        given: Any = (*args, *kwargs.values()) if kwargs else args
        given = flattened(given) if lists else given
        if has_torch_function(given) and _any_override(given):
            return handle_torch_function(handle, given, *args, **kwargs)
        return function(*args, **kwargs)

    # Dynamo counts recompilations per code object, so each op needs one of its own.
    op.__code__ = op.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    opaque.__name__ = opaque.__qualname__ = f"op_by_op_{function.__name__}"
    handle = present(op) if present else op
    return handle


def _any_override(values: Iterable[Any]) -> bool:
    return any(
        kind is not torch.Tensor and getattr(kind, "__torch_function__", None) not in _NO_OVERRIDE
        for kind in map(type, values)
    )


def _as_number(value: Any) -> Any:
    """Dynamo takes a NumPy scalar for an array, and would pass it on as a tensor."""
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
