"""What only a fresh process can show: import order, a missing Triton, vendoring, exit codes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from op_table import BACKENDS

from op_by_op.__main__ import main

ROOT = Path(__file__).parent.parent
USE = """
def use(package):
    x = torch.linspace(-2, 2, 12, device=package.device()).view(3, 4).requires_grad_()
    ours, theirs = (m.softmax(m.silu(x), 1)[0, 0] for m in (package, torch.nn.functional))
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, x)) for y in (ours, theirs)])
"""


def python(folder, *arguments, path=(), status=0):
    search = os.pathsep.join(map(str, [*path, ROOT, os.getenv("PYTHONPATH", ROOT)]))
    environment = {**os.environ, "PYTHONPATH": search}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
def test_a_vendored_copy_beside_the_original_with_triton_imported_first(tmp_path):
    shutil.copytree(
        ROOT / "kernels", tmp_path / "vendor" / "fast", ignore=shutil.ignore_patterns("__pycache__")
    )
    script = f"""{USE}
import sys, torch, triton.language
torch.optim.SGD([torch.zeros(1, requires_grad=True)])
from vendor import fast
use(fast)
assert "kernels" not in sys.modules and "op_by_op" not in sys.modules
import op_by_op as kernels
for package in (fast, kernels):
    for name in package.available_backends():
        with package.backend(name):
            use(package)
x = torch.randn(5, device=kernels.device())
both = torch.compile(lambda x: fast.relu(x) - kernels.relu(-x), fullgraph=True, backend="aot_eager")
assert torch.equal(both(x), x)
"""
    python(tmp_path, "-c", script)


def test_importing_loads_little_and_compiles_nothing(tmp_path):
    script = """
import sys, torch
events = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and events.append(args))
import op_by_op
from op_by_op.backends.metal import compiled
from op_by_op.elementwise.launches import PLANS
assert not {"matplotlib", "IPython", "op_by_op.book"} & set(sys.modules)
assert not events, events
assert not (PLANS or compiled.cache_info().currsize or torch.cuda.is_initialized())
"""
    python(tmp_path, "-c", script)


@pytest.mark.skipif("metal" not in BACKENDS, reason="needs Metal")
def test_without_triton_metal_is_the_default(tmp_path):
    script = f"""{USE}
import pytest, torch, op_by_op as kernels
from op_by_op.__main__ import main
assert kernels.available_backends() == ("metal",)
use(kernels)
with pytest.raises(RuntimeError, match="Triton is not installed"), kernels.backend("triton"):
    pass
assert main(["check", "--backend", "triton"]) == 2
assert main(["check", "--op", "relu"]) == 0
"""
    assert "0 failed" in python(tmp_path, "-c", script, path=[ROOT / "tests" / "without_triton"])


def test_the_command_line_passes_on_its_status(tmp_path):
    assert "Choose from" in python(tmp_path, "-m", "op_by_op", "check", "--op", "rleu", status=2)


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), ([], 2), (["fly"], 2), (["book"], 2)]
)
def test_usage(arguments, status, capsys):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == status
    assert "usage: python -m op_by_op" in "".join(capsys.readouterr())
