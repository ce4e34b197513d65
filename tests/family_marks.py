"""Says which family of ops a test belongs to."""

import ast
import inspect
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from op_by_op import ops
from op_by_op.ops.families import families

FAMILIES = families()
FAMILY_OF = {op: name for name, family in FAMILIES.items() for op in family.twins}


def of_family(family, *values, id=None):
    """One set of a test's parameters, with the family's marker."""
    return pytest.param(*values, id=id, marks=pytest.mark.family(family))


def each_row(argument, table, names=None):
    """Parametrise `argument` over one table of every `cases.py`, or over the rows with `names`."""
    found = {}
    for family, cases in FAMILIES.items():
        rows = getattr(cases, table)
        for name, row in rows.items() if isinstance(rows, dict) else [(r.name, r) for r in rows]:
            assert name not in found, f"two rows of {table} are named {name}"
            found[name] = of_family(family, row, id=name)
    return pytest.mark.parametrize(argument, [found[name] for name in names or found])


def families_called(*values):
    """The families that an unmarked test and its parameters use.

    A parameter may be an op or an op's name. A function counts if its own source has an op as in
    `kernels.relu` or `m.relu`.
    """
    found = set()
    for value in values:
        named = [op for op in FAMILY_OF if value is getattr(ops, op)]
        if isinstance(value, str):
            named = [value] if value in FAMILY_OF else []
        elif not named and (inspect.isfunction(value) or inspect.ismethod(value)):
            code = inspect.unwrap(value).__code__
            named = _ops_by_function(code.co_filename)[code.co_firstlineno]
        found |= {FAMILY_OF[op] for op in named}
    return found


@cache
def _ops_by_function(filename):
    """For the first line of each function in a test file, the ops that its body names."""
    found, path = defaultdict(set), Path(filename)
    if path.parent != Path(__file__).parent:
        return found
    for function in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(function, ast.FunctionDef):
            first, body = [*function.decorator_list, function][0], function.body
        elif isinstance(function, ast.Lambda):
            first, body = function, [function.body]
        else:
            continue
        for node in (node for statement in body for node in ast.walk(statement)):
            match node:
                case ast.Attribute(ast.Name("kernels" | "m"), name) if name in FAMILY_OF:
                    found[first.lineno].add(name)
    return found
