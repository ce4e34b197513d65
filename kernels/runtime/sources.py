"""Find the kernels in an op's folder."""

from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from types import ModuleType
from typing import Any

import torch

from ..backends import triton
from ..backends.plans import Function
from .define import define


class Sources:
    """A package's `kernel.py`, where Triton is installed, and the text of its `kernel.metal`."""

    def __init__(self, package: str | None, stem: str = "kernel") -> None:
        assert package is not None
        self.triton: ModuleType | None = None
        if triton.INSTALLED:
            self.triton = import_module(f".{stem}", package)
        self.metal = files(package).joinpath(f"{stem}.metal").read_text()

    def define(self, name: str, **options: Any) -> Callable[..., torch.Tensor]:
        """Call `kernels.define` with these sources."""
        return define(name, triton=self.triton, metal=self.metal, **options)

    def function(self, name: str, scalars: int = 0) -> Function:
        """Return the elementwise function that both files call `name`."""
        jit = self.triton and getattr(self.triton, name)
        return Function(name, jit, self.metal, (float,) * scalars)

    def row_function(
        self,
        name: str,
        scalars: tuple[type, ...] = (),
        *,
        summarize: str | None = None,
        merge: str | None = None,
        conclude: str | None = None,
        finish: str | None = None,
    ) -> Function:
        """Return the row op whose stages have these names in both files."""
        stages = (summarize, merge, conclude, finish)
        jit = self.triton and tuple(stage and getattr(self.triton, stage) for stage in stages)
        return Function(name, jit, self.metal, scalars, stages)
