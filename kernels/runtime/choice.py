"""Which backend runs a call, and on which device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import ModuleType

import torch

from ..backends import metal, triton
from .recomputation import restore_in_checkpoints

BACKENDS: dict[str, ModuleType] = {"triton": triton, "metal": metal}


class _Choice(threading.local):
    """The innermost `backend` block. A ContextVar would break `torch.compile(fullgraph=True)`."""

    def __init__(self) -> None:
        self.name: str | None = None


chosen = _Choice()


def available_backends() -> tuple[str, ...]:
    """Return the names of the backends that can run here, best first."""
    usable = [name for name, module in BACKENDS.items() if not module.missing()]
    return tuple(sorted(usable, key=lambda name: BACKENDS[name].DEVICE == "cpu"))


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's ops on the backend `name`, "triton" or "metal", inside a `with` block.

    Without it, the tensor's device decides. Backward, and the recomputation of a checkpoint, run
    on the backend that ran forward, also after the block has ended.
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose one of {', '.join(BACKENDS)}")
    if reason := BACKENDS[name].missing():
        raise RuntimeError(f"the {name} backend cannot run here: {reason}")
    restore_in_checkpoints(present_choice)
    with choosing(name):
        yield


def present_choice() -> Callable[[], AbstractContextManager[None]]:
    """Return a way to make this thread's present choice again."""
    return partial(choosing, chosen.name)


@contextmanager
def choosing(name: str | None) -> Iterator[None]:
    """Set the choice without checking it; None leaves it to the tensor's device."""
    previous, chosen.name = chosen.name, name
    try:
        yield
    finally:
        chosen.name = previous


def current() -> str:
    """Return the chosen backend, or else the best one."""
    if name := chosen.name or next(iter(available_backends()), None):
        return name
    raise RuntimeError(f"no backend can run here: {triton.missing()}, and {metal.missing()}")


def device() -> torch.device:
    """Return the device whose tensors the current backend takes: cuda, mps or cpu."""
    return torch.device(BACKENDS[current()].DEVICE)


def executor() -> str:
    """Say what executes the current backend's kernels: a GPU, the interpreter or the host build."""
    return BACKENDS[current()].executor()


def supported_dtypes() -> tuple[torch.dtype, ...]:
    """Return the real floating dtypes of the current backend."""
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return tuple(dtype for dtype in floats if dtype not in BACKENDS[current()].MISSING_DTYPES)


@cache
def resolve(name: str | None, where: torch.device) -> str:
    """Return the backend for tensors on `where`, given the choice `name`, or say why none is."""
    if where.type == "meta":
        return name or "triton"  # Nothing is launched.
    # With a GPU present, a CPU tensor is a mistake: the host build takes it only when asked to.
    for candidate in (name,) if name else available_backends()[:1]:
        if where.type == BACKENDS[candidate].DEVICE:
            return candidate
    with choosing(name):
        advice = f"move it with .to(kernels.device()), which is {device()} here"
        problem = f"the {current()} backend ({executor()}) cannot take a tensor on {where}"
    for other in available_backends():
        if where.type == BACKENDS[other].DEVICE:
            advice += f', or use `with kernels.backend("{other}")`'
    raise RuntimeError(f"{problem}: {advice}")
