"""Make a checkpoint recompute with the kernels that its forward pass used.

`kernels.backend` and `kernels.patched` are blocks, and backward may run after they have ended or on
another thread. PyTorch's checkpoint restores autocast and the random state, but knows of no other.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from . import private

# Called as a checkpoint begins. It returns a way to enter again the state that holds now.
Capture = Callable[[], Callable[[], AbstractContextManager[Any]]]

_captures: list[Capture] = []


def restore_in_checkpoints(capture: Capture) -> None:
    """Have every later checkpoint restore what `capture` finds, while it recomputes."""
    if not torch.compiler.is_compiling() and capture not in _captures:
        _captures.append(capture)
        if _captures[0] is capture:
            private.wrap_recomputations(_in_present_state)


def _in_present_state(function: Callable[..., Any]) -> Callable[..., Any]:
    blocks = [capture() for capture in _captures]

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block())
            return function(*args, **kwargs)

    return recompute
