"""Finds every family's `cases.py`. `import op_by_op` does not load them."""

from functools import cache
from importlib import import_module
from pathlib import Path

from .case_types import Family


@cache
def families() -> dict[str, Family]:
    """Return each family's cases by the name of its folder, in alphabetical order."""
    names = sorted(path.parent.name for path in Path(__file__).parent.glob("*/cases.py"))
    return {name: import_module(f".{name}.cases", __package__).CASES for name in names}
