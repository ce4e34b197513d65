"""Every public op passes the checker on every backend that runs here."""

import pytest
from family_marks import of_family

import op_by_op as kernels
from op_by_op.checking import suite


@pytest.mark.parametrize("entry", [of_family(e.family, e, id=e.name) for e in suite.entries()])
@pytest.mark.parametrize("backend", kernels.available_backends())
def test_op_passes_the_checker(backend, entry):
    with kernels.backend(backend):
        report = entry.check()
    assert report.ok, str(report)
