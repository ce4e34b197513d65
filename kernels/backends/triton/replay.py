"""The launch cache: record the kernels that a launch starts, and start them again on new tensors.

Choosing tiles, and Triton's own search for the compiled kernel, take several times as long as
starting it. A launch that does nothing but allocate scratch memory and start kernels makes the
same choices whenever its scalars and its tensors' layouts are the same. So all that has to change
the next time is the addresses.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

Start = tuple[Callable[..., None], Sequence[Any]]  # A compiled kernel with its grid, and arguments.


class _Listener(threading.local):
    starts: list[Start] | None = None


_listener = _Listener()


def started(kernel: Callable[..., None], args: Sequence[Any]) -> None:
    """Report that `kernel(*args)` has just been called."""
    if _listener.starts is not None:
        _listener.starts.append((kernel, args))


@contextmanager
def listening() -> Iterator[list[Start]]:
    """Yield a list that gains each kernel that this thread reports inside the block."""
    outer, _listener.starts = _listener.starts, []
    try:
        yield _listener.starts
    finally:
        _listener.starts = outer


class Pointer(NamedTuple):
    """An address, as so many bytes past the start of one of the operands or scratch buffers."""

    buffer: int
    offset: int


class Ambiguous(Exception):
    """A kernel got a view of memory that several operands share, so it could belong to either."""


class Recording:
    """The kernels that one launch started on `operands`, each of which is a distinct object."""

    def __init__(self, starts: list[Start], operands: Sequence[Tensor]) -> None:
        self.scratch_bytes: list[int] = []
        self.steps = []
        scratch: dict[int, int] = {}

        def pointer(tensor: Tensor) -> Pointer:
            storage = tensor.untyped_storage()
            owners = [k for k, operand in enumerate(operands) if operand is tensor] or [
                k
                for k, operand in enumerate(operands)
                if operand.untyped_storage().data_ptr() == storage.data_ptr()
            ]
            if len(owners) > 1:
                raise Ambiguous
            if owners:
                return Pointer(owners[0], tensor.data_ptr() - operands[owners[0]].data_ptr())
            if storage.data_ptr() not in scratch:
                scratch[storage.data_ptr()] = len(operands) + len(scratch)
                self.scratch_bytes.append(storage.nbytes())
            return Pointer(scratch[storage.data_ptr()], tensor.data_ptr() - storage.data_ptr())

        for kernel, args in starts:
            constants, pointers, tuples = list(args), [], []
            for k, arg in enumerate(args):
                if isinstance(arg, Tensor):
                    pointers.append((k, *pointer(arg)))
                    constants[k] = None
                elif isinstance(arg, tuple) and any(isinstance(item, Tensor) for item in arg):
                    tuples.append((k, [item if item is None else pointer(item) for item in arg]))
                    constants[k] = None
            self.steps.append((kernel, constants, pointers, tuples))

    def replay(self, *operands: Tensor) -> None:
        """Start the same kernels on these operands, with new scratch memory."""
        for size in self.scratch_bytes:
            operands += (operands[0].new_empty(size, dtype=torch.uint8),)
        at = list(map(Tensor.data_ptr, operands))
        for kernel, constants, pointers, tuples in self.steps:
            args = constants.copy()
            for k, buffer, offset in pointers:
                args[k] = at[buffer] + offset
            for k, items in tuples:
                args[k] = tuple([item and at[item[0]] + item[1] for item in items])
            kernel(*args)
