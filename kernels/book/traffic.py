"""Counts the memory traffic of a call, one kernel or PyTorch op at a time."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.watching import Launch, Watch, watching
from ..runtime.private import TorchDispatchMode

# What emulates a GPU calls PyTorch too, and a real GPU would do none of that.
_EMULATORS = tuple(
    f"{__name__.partition('.')[0]}.backends.{name}"
    for name in ("triton.private", "triton.interpreter", "metal.watched")
)


class Step(NamedTuple):
    """One pass over memory."""

    name: str
    launched: bool  # Whether this is a Triton or Metal kernel, and not an op of PyTorch's.
    reads: list[Tensor]
    writes: list[Tensor]

    @property
    def bytes(self) -> int:
        """The size of all the tensors. What a stride of 0 repeats is counted once."""
        return sum(
            x[tuple(slice(None if stride else 1) for stride in x.stride())].nbytes
            for x in (*self.reads, *self.writes)
        )


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _memory(x: Tensor) -> torch.UntypedStorage:
    return x.untyped_storage()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._unwritten: set[torch.UntypedStorage] = set()

    def _record(self, step: Step) -> None:
        self._unwritten -= set(map(_memory, step.writes))
        self.steps.append(step)

    def launch(self, launch: Launch) -> None:
        # A launcher may pass one tensor again, in place of the buffers that it has no use for.
        tensors = {id(x): x for x in launch.tensors}.values()
        reads = [x for x in tensors if _memory(x) not in self._unwritten]
        writes = [x for x in tensors if _memory(x) in self._unwritten]
        self._record(Step(launch.kernel, True, reads, writes))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = len(self.steps)
        result = func(*args, **(kwargs or {}))
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(module.startswith(_EMULATORS) for module in modules):
            return result
        name = func.__name__.partition(".")[0]
        reads, writes = list(_tensors([args, *(kwargs or {}).values()])), list(_tensors([result]))
        if not reads and not writes:  # A question about dtypes, say.
            return result
        in_place = name.endswith("_") or "out" in (kwargs or {})
        if len(self.steps) > before:
            # A registered op allocates out of our sight, but says which tensors are its results.
            made = set(map(_memory, writes))
            self.steps[before:] = [
                step._replace(
                    reads=[x for x in step.reads if _memory(x) not in made],
                    writes=[x for x in step.reads if _memory(x) in made] + step.writes,
                )
                for step in self.steps[before:]
            ]
        elif "empty" in name:
            self._unwritten |= set(map(_memory, writes))
        elif name.endswith("_like") or name.startswith("new_"):
            self._record(Step(name, False, [], writes))
        elif in_place or not writes or not set(map(_memory, writes)) <= set(map(_memory, reads)):
            self._record(Step(name, False, reads, writes))
        return result


def traffic(fn: Callable[..., Any], *args: Any) -> list[Step]:
    """Call `fn(*args)`, and return each kernel and PyTorch op that moved data, in order.

    Views and `empty` move none. A step is taken to pass once over each of its tensors, and a kernel
    to write those that were allocated during the call and that nothing has written yet. `trace`
    has a kernel's real accesses, but does not see PyTorch's ops.
    """
    recorder = _Recorder()
    with watching(Watch(before_launch=recorder.launch, emulate=False, uncached=True)), recorder:
        fn(*args)
    return recorder.steps
