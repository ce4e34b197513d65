"""Answers `import kernels`: with Hugging Face's library if that is installed, or else with us.

Our modules only ever run as `op_by_op.*`, because a second copy would register the operators again.
"""

import sys
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import cast

NAME, ALIAS = "op_by_op", "kernels"


def _share_modules() -> None:
    # All at once: importing them singly would bind `book.speed`, a function, to its module again.
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == NAME:
            sys.modules[ALIAS + name.removeprefix(NAME)] = module


class _Submodule(SourceFileLoader):
    """Imports `op_by_op.x` for `kernels.x`. It has the file's code too, which `python -m` runs."""

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        real = find_spec(NAME + name.removeprefix(ALIAS)) if name.startswith(f"{ALIAS}.") else None
        if real is None or real.origin is None:
            return None
        return spec_from_file_location(name, real.origin, loader=cls(name, real.origin))

    def exec_module(self, module: ModuleType) -> None:
        import_module(NAME + self.name.removeprefix(ALIAS))
        _share_modules()


def _hugging_faces() -> ModuleSpec | None:
    """Their package, even if a checkout or our stand-in comes before it on the path."""
    if not any(metadata.distributions(name=ALIAS)):
        return None
    path = [
        entry
        for entry in sys.path
        if not (Path(entry, ALIAS, "ops", "relu").is_dir() or Path(entry).match(f"{NAME}/stand_in"))
    ]
    return PathFinder.find_spec(ALIAS, path)


def _load(spec: ModuleSpec | None) -> None:
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise


def redirect() -> ModuleSpec:
    """Replace the module being imported as `kernels`, and return the spec of `op_by_op`."""
    sys.modules.pop(f"{ALIAS}.alias", None)
    if NAME not in sys.modules:
        _load(spec_from_file_location(NAME, Path(__file__).with_name("__init__.py")))
    if theirs := _hugging_faces():
        _load(theirs)
    else:
        sys.meta_path.insert(0, _Submodule)
        _share_modules()
    return cast(ModuleSpec, sys.modules[NAME].__spec__)
