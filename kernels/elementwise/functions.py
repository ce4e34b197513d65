"""The functions of values that an elementwise op gives to the traversal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends import metal, triton

# (backend, dtype, *the op's scalars) -> the numbers that the kernel takes. It runs in the launch,
# where a scalar has a value even if it was symbolic.
Prepare = Callable[..., Sequence[float]]


@dataclass(frozen=True, eq=False)
class Function:
    """One function of values, written for both backends."""

    name: str
    triton: Any  # A jit function, or None where there is no Triton version.
    metal: str | None  # Source text that defines `name`.
    scalars: int = 0  # How many numbers it takes after the tensors' values.
    prepare: Prepare | None = None


def function_in(
    package: str | None, name: str, scalars: int = 0, prepare: Prepare | None = None
) -> Function:
    """Return the function that a family's kernel.py and kernel.metal both call `name`."""
    module = triton.load(package, "kernel")
    source = metal.read(package, "kernel.metal")
    return Function(name, module and getattr(module, name), source, scalars, prepare)
