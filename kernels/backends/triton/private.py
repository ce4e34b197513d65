"""Every private API of Triton's that the package uses: for launching, interpreting and compiling.

A release of Triton may change any of them. tests/test_private_apis.py tries each one, and fails
if another module reaches for one.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core
from triton.runtime import _allocation, driver, interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

Builder = interpreter.InterpreterBuilder

# The interpreter keeps the current program in globals and patches triton.language while it runs.
_one_at_a_time = threading.RLock()
# A fork waits its turn, or the child would inherit those patches and a lock that nobody releases.
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time.release,
)

_plain_run, _plain_splat, _plain_cast = JITFunction.run, Builder.create_splat, Builder.cast_impl
_plain_patch_tensor = interpreter._patch_lang_tensor
_ANNOTATED = {"fp64": (np.float64, tl.float64), "i64": (np.int64, tl.int64)}

absent_gpu: tuple[str, int, int] | None = None  # The fields of a `Gpu`, inside `compiling_only`.


def interpreter_requested() -> bool:
    """Say whether TRITON_INTERPRET is set."""
    return triton.knobs.runtime.interpret


def default_allocator(allocate: Callable[..., Any]) -> None:
    """Give this thread an allocator, if it has none. `tl.make_tensor_descriptor` needs one."""
    if isinstance(_allocation._allocator.get(), _allocation.NullAllocator):
        triton.set_allocator(allocate)


def starter(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """Return `compiled[grid]`, less the microseconds that it spends on hooks when none is set."""
    grid = (*grid, 1, 1)[:3]
    with_hooks, knobs = compiled[grid], triton.knobs.runtime
    run, handles = compiled.run, (compiled.function, compiled.packed_metadata)
    device, current_stream = driver.active.get_current_device(), driver.active.get_current_stream

    def start(*args: Any) -> None:
        if getattr(knobs.launch_enter_hook, "calls", knobs.launch_enter_hook):
            with_hooks(*args)
        else:
            run(*grid, current_stream(device), *handles, None, None, None, *args)

    return start


def report_launches(module: ModuleType, report: Callable[..., None]) -> None:
    """After each launch of a kernel of `module`, call `report(compiled kernel, all arguments)`."""

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], **options: Any) -> Any:
        compiled = JITFunction.run(kernel, *args, grid=grid, **options)
        if compiled is not None:  # The interpreter compiles nothing.
            named = [options[name] for name in kernel.arg_names[len(args) :]]
            report(starter(compiled, grid), (*args, *named))
        return compiled

    for kernel in vars(module).values():
        if isinstance(kernel, JITFunction) and kernel.fn.__module__ == module.__name__:
            kernel.run = partial(run, kernel)  # type: ignore[method-assign]


def interpret_every_kernel() -> None:
    """Make every `@triton.jit` function of this process take CPU tensors, and round as a GPU does.

    Triton's own switch, TRITON_INTERPRET, is read as each function is decorated, so it comes too
    late once anything has imported Triton. Redirecting launches and calls works in any order.
    """
    Builder.create_splat, Builder.cast_impl = _splat, _cast
    interpreter._patch_lang_tensor = _patch_tensor
    JITFunction.run = _launch  # type: ignore[method-assign]
    JITFunction.__call__ = _call  # type: ignore[method-assign]
    # There is no GPU to time. All configurations tie, so the autotuner takes the first.
    Autotuner._bench = lambda *args, **kwargs: [0.0]  # type: ignore[method-assign]


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _languages() -> Any:
    """Triton patches the modules that a function can see, and `tl.sum` needs `core` patched too."""
    return tl, core


def _launch(self: Any, *args: Any, **kwargs: Any) -> Any:
    kinds = {parameter.name: parameter.annotation for parameter in self.params}
    args = (*map(_typed, args, kinds.values()), *args[len(kinds) :])
    kwargs = {name: _typed(value, kinds.get(name)) for name, value in kwargs.items()}
    # A GPU overflows and divides by zero in silence, also in lanes that a `where` discards.
    with _one_at_a_time, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        patches = interpreter._patch_lang(_languages)
        try:
            return _interpreted(self.fn).run(*args, **kwargs)
        finally:
            patches.restore()


def _typed(value: Any, annotation: Any) -> Any:
    """Give a number the 64-bit type that its parameter asks for, which the interpreter ignores."""
    if annotation not in _ANNOTATED or not isinstance(value, int | float):
        return value
    stored, kind = _ANNOTATED[annotation]
    return tl.tensor(interpreter.TensorHandle(np.array([value], stored), kind), kind)


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(self.fn).rewrite()(*args, **kwargs)


def _patch_tensor(tensor: Any, scope: Any) -> None:
    # Under NumPy 2.4, Triton 3.6 cannot loop over `range(n)` where n is an argument.
    _plain_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _splat(self: Any, block_type: Any, scalar: Any) -> Any:
    # A scalar comparison keeps its operands' type, so broadcasting it would turn it into floats.
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _plain_splat(self, block_type, scalar)


def _cast(self: Any, source: Any, target: Any) -> Any:
    """Convert to and from bfloat16, which the interpreter truncates and whose subnormals it loses.

    It stores a bfloat16 as a uint16, which is the top half of the same number's float32.
    """
    if source.dtype.scalar == tl.bfloat16:
        single = (source.data.astype(np.uint32) << 16).view(np.float32)
        source = interpreter.TensorHandle(single, tl.float32)
    if target.scalar != tl.bfloat16:
        return _plain_cast(self, source, target)
    single = source.data.astype(np.float32)
    bits = single.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    rounded = np.where(np.isnan(single), 0x7FC0, nearest_even).astype(np.uint16)
    return interpreter.TensorHandle(rounded, tl.bfloat16)


@contextmanager
def compiling_only(
    arch: int = 90, processors: int = 132, shared_bytes: int = 227 * 2**10
) -> Iterator[list[Any]]:
    """Compile each launch in the block for a GPU that need not be there, and run none.

    The block yields a list that gains each compiled kernel. See a kernel's `.asm["ptx"]`.
    """
    global absent_gpu
    compiled: list[Any] = []

    def compile_only(self: Any, *args: Any, **options: Any) -> None:
        compiled.append(_plain_run(self, *args, **options | {"warmup": True}))

    stand_in = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    real_run, real_driver = JITFunction.run, driver._active
    absent_gpu = f"sm_{arch}", processors, shared_bytes
    JITFunction.run = compile_only  # type: ignore[method-assign]
    driver.set_active(stand_in)
    try:
        yield compiled
    finally:
        absent_gpu = None
        JITFunction.run = real_run  # type: ignore[method-assign]
        driver.set_active(real_driver)
