"""Every Triton kernel compiles for an H100. The interpreter accepts more than the compiler."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from op_table import CASES

import op_by_op as kernels
from op_by_op.runtime.op import PLANS

pytest.importorskip("triton")
from op_by_op.backends.triton.ahead import compile_launches

PACKAGE = Path(kernels.__file__).parent


def empty(*shape, dtype=torch.bfloat16):
    """Nothing runs, so the memory is never touched."""
    return torch.empty(shape, dtype=dtype, device=kernels.device())


def both_ways(op, *inputs):
    inputs = [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs]
    result = op(*inputs)
    torch.autograd.grad(result, [x for x in inputs if x.requires_grad], torch.empty_like(result))


def compiled(op, *inputs):
    with kernels.backend("triton"):
        return compile_launches(lambda: both_ways(op, *inputs), PLANS, arch=90)


def other_paths():
    """What the table's small float32 inputs do not reach."""
    labels = empty(4, dtype=torch.int64)
    yield kernels.hardswish, empty(3, 2**30)[:, :64]  # 64-bit offsets
    yield kernels.huber_loss, empty(300, 300), empty(300, 300).T  # a tiled sum in two steps
    yield kernels.gelu, empty(9, dtype=torch.float64)
    yield kernels.elu, empty(9, dtype=torch.float64)
    yield kernels.sgn, empty(9, dtype=torch.complex128).conj()
    yield (lambda x: kernels.softmax(x, 1)), empty(4, 50_257)
    yield (lambda x, w: kernels.layer_norm(x, w.shape, w, w)), empty(4, 20_000), empty(20_000)
    yield (lambda x: kernels.cross_entropy(x, labels, label_smoothing=0.1)), empty(4, 50_257)


def test_every_function_compiles_for_sm_90():
    built = []
    for case in CASES:
        built += compiled(case.ours, *case.inputs())
    for op, *inputs in other_paths():
        built += compiled(op, *inputs)
    assert all(".target sm_90" in kernel.asm["ptx"] and kernel.asm["cubin"] for kernel in built)

    # The first stage of the compiler's output names each function that was called.
    reached = "".join(kernel.asm["source"] for kernel in built)
    files = [*PACKAGE.glob("ops/*/*kernel.py"), *PACKAGE.glob("backends/triton/device/*.py")]
    missing = [
        f"{path.parent.name}.{path.stem}.{node.name}"
        for path in files
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.decorator_list and node.name != "entry"
    ]
    assert len(missing) > 80
    assert [name for name in missing if f"{name}__" not in reached] == []


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (kernels.relu, (2**20 + 1,)),
        (lambda x: kernels.clamp(x, 0, 1), (2**20 + 1,)),
        (kernels.glu, (64, 112)),
        (lambda x: kernels.softmax(x, 1), (4, 50_257)),
    ],
    ids=["dense", "mask", "strided", "rows"],
)
def test_awkward_lengths_keep_their_128_bit_stores(op, shape):
    for kernel in compiled(op, empty(*shape)):
        assert re.search(r"st\.global\S*\.v4\.b32", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize("length", [8192, 2**17])
def test_rows_fit_the_shared_memory_of_a_smaller_gpu(length, monkeypatch):
    limit = 99 * 2**10  # That of an RTX 4090.
    monkeypatch.setattr("op_by_op.backends.triton.launcher._gpu", lambda: (2, limit))
    x, weight = empty(8, length, dtype=torch.float32), empty(length, dtype=torch.float32)
    built = compiled(lambda x, w: kernels.softmax(kernels.rms_norm(x, w.shape, w), 1), x, weight)
    assert 0 < max(kernel.metadata.shared for kernel in built) <= limit


def test_a_tile_loads_widely_at_multiples_of_8():
    (kernel,) = compiled(lambda x: kernels.contiguous(x.T), empty(200, 136))
    assert set(re.findall(r"(?:ld|st)\.global\S*", kernel.asm["ptx"])) == {
        "ld.global.v4.b32",
        "st.global.v4.b32",
    }


def test_a_sum_that_needs_no_load_is_still_shared_between_threads():
    """Otherwise each thread unrolls the whole row, and the compiler runs for many minutes."""
    labels = empty(4, dtype=torch.int64)
    built = [
        *compiled(lambda x: kernels.cross_entropy(x, labels, label_smoothing=0.1), empty(4, 4096)),
        *compiled(lambda x: kernels.log_softmax(x, 1).sum(), empty(4, 20_000)),
        *compiled(lambda x: kernels.rms_norm(x.expand(4, 4096), (4096,)), empty(4, 1)),
    ]
    assert max(kernel.asm["ptx"].count(";") for kernel in built) < 5000


def test_an_edited_stage_is_not_served_from_tritons_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "kernels")
    script = """
import torch, kernels
from op_by_op.backends.triton.ahead import compile_launches
x = torch.empty(4, 64, device=kernels.device())
print(compile_launches(lambda: kernels.log_softmax(x, 1), kernels.runtime.op.PLANS)[0].hash)
"""
    stage, hashes = tmp_path / "kernels/ops/softmax/kernel.py", set()
    for old in ("", " - tl.log(total)"):
        stage.write_text(stage.read_text().replace(old, ""))
        hashes.add(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert len(hashes) == 2
