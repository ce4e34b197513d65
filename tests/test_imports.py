"""The package's imports run one way. Those inside functions and under TYPE_CHECKING count too."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kernels"


def import_graph(folder, package="op_by_op"):
    """For each module, the package's modules that it imports."""
    paths = {}
    for path in folder.rglob("*.py"):
        name = ".".join([package, *path.relative_to(folder).with_suffix("").parts])
        paths[name.removesuffix(".__init__")] = path
    graph = {}
    for module, path in paths.items():
        parent = module if path.stem == "__init__" else module.rpartition(".")[0]
        named = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    named |= {alias.name for alias in names}
                case ast.ImportFrom(source, names, level):
                    source = resolve_name("." * level + (source or ""), parent)
                    inner = [f"{source}.{alias.name}" for alias in names]
                    named |= {name if name in paths else source for name in inner}
                case ast.Call(function, [ast.Constant(str(name)), *_]):
                    if ast.unparse(function).endswith("import_module"):
                        named.add(resolve_name(name, parent))
        graph[module] = named & set(paths)
    return graph


def cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_package_has_no_import_cycle():
    found = cycle(import_graph(PACKAGE))
    assert not found, " imports ".join(found)


def test_ops_import_nothing_from_the_layers_above():
    above = tuple(f"op_by_op.{name}" for name in ("bench", "book", "checking"))
    graph = import_graph(PACKAGE)
    lower = [module for module in graph if module.startswith("op_by_op.ops")]
    assert lower
    assert [(m, name) for m in lower for name in graph[m] if name.startswith(above)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from . import a",
        "import op_by_op.a",
        "def f():\n    from .a import x",
        "if TYPE_CHECKING:\n    from op_by_op.a import x",
        "import_module('.a', __package__)",
    ],
)
def test_each_kind_of_import_can_close_a_cycle(source, tmp_path):
    (tmp_path / "b.py").write_text(source)
    (tmp_path / "a.py").write_text("")
    assert cycle(import_graph(tmp_path)) == []
    (tmp_path / "a.py").write_text("from .b import y")
    assert set(cycle(import_graph(tmp_path))) == {"op_by_op.a", "op_by_op.b"}
