"""Leaves out, visibly, the cells that need a backend which this machine lacks."""

import ast

from IPython import get_ipython

from ..runtime.choice import available_backends
from .page import box, emit

# The test suite recognises a cell that was left out by these words.
LEFT_OUT = "[Left out:"

REASONS = {
    "triton": "Triton is not installed here (it has no macOS release)",
    "metal": "there is neither an Apple GPU nor a C++ compiler here to run Metal source "
    "(installing the ziglang package provides a compiler)",
}


class _Cut(ast.NodeTransformer):
    """Ends a cell at a `needs(...)` that is not met. An exception would also end "Run All"."""

    def visit_Module(self, node: ast.Module) -> ast.Module:
        for position, statement in enumerate(node.body):
            match statement:
                case ast.Expr(
                    ast.Call(ast.Attribute(ast.Name("book"), "needs"), [ast.Constant(name)])
                ) if name not in available_backends():
                    del node.body[position + 1 :]
                    break
        return node


def _installed() -> bool:
    shell = get_ipython()
    return shell is not None and any(isinstance(step, _Cut) for step in shell.ast_transformers)


def install() -> None:
    shell = get_ipython()
    if shell is not None and not _installed():
        shell.ast_transformers.append(_Cut())


def needs(backend: str) -> None:
    """Where `backend` is absent, say so and leave out the rest of this cell.

    Write it as `book.needs("triton")` or `book.needs("metal")`, unindented, on a line of its own.
    """
    if backend not in REASONS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(REASONS)}")
    if backend in available_backends():
        return
    if not _installed():
        raise RuntimeError(f"{REASONS[backend]}; call book.setup() first to leave such cells out")
    emit(
        box(f"<b>This cell was left out:</b> {REASONS[backend]}."),
        f"{LEFT_OUT} {REASONS[backend]}]",
    )
