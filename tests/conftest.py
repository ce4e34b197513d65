"""`pytest --op=NAME` runs the tests that carry one family's marker, and that family's chapter."""

import pytest
from built_site import browser, page, window  # noqa: F401 (fixtures)
from family_marks import FAMILIES, FAMILY_OF, families_called


def pytest_addoption(parser):
    parser.addoption("--op", metavar="NAME", help="run only the tests of this family, or this op's")


def pytest_configure(config):
    config.addinivalue_line("markers", "family(*names): the folders of kernels/ops that it tests")
    name = config.getoption("op", None)
    if name is not None and name not in {*FAMILIES, *FAMILY_OF}:
        raise pytest.UsageError(
            f"no family or op is named {name!r}. The families are {', '.join(FAMILIES)}."
        )


def families_of(item):
    if item.path.suffix == ".ipynb":
        return {item.path.stem.removesuffix("_backward")}
    marked = {name for mark in item.iter_markers("family") for name in mark.args}
    if unknown := marked - set(FAMILIES):
        raise pytest.UsageError(f"{item.nodeid} is marked with unknown families: {sorted(unknown)}")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return marked or families_called(item.function, *parameters)


def pytest_collection_modifyitems(config, items):
    if name := config.getoption("op", None):
        family = name if name in FAMILIES else FAMILY_OF[name]
        chosen = {item: family in families_of(item) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not chosen[item]])
        items[:] = filter(chosen.get, items)
