"""The decorators that make an op's Python functions safe under `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .choice import choosing, chosen

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
    """Hide `function` from Dynamo, which would drop its forward-mode and vmap rules.

    AOTAutograd still traces through it, down to the registered operators.
    """

    @torch.compiler.allow_in_graph
    def opaque(backend: str | None, *args: Any, **kwargs: Any) -> torch.Tensor:
        with choosing(backend):
            return function(*args, **kwargs)

    @wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        if not is_dynamo_compiling():
            return function(*args, **kwargs)
        # Reading the backend and the scalars here makes Dynamo recompile when they change.
        named = {name: _constant(value) for name, value in kwargs.items()}
        return opaque(chosen.name, *[_constant(value) for value in args], **named)

    # Dynamo counts recompilations per code object, so each op needs one of its own.
    op.__code__ = op.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    opaque.__name__ = opaque.__qualname__ = f"op_by_op_{function.__name__}"
    return op


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Where Dynamo has given up on a caller, stop it from compiling our launchers piece by piece.

    `torch.compiler.disable` does the same with a wrapper, which every call would pay for.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def _constant(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, float) else value
