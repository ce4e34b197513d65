"""The stand-in for a Mac refuses what a Mac refuses. `make test-as-mac` runs these."""

import math
import os
import sys

import pytest
import torch
import torch.nn.functional as F

import op_by_op as kernels

pytestmark = pytest.mark.skipif(
    "as_mac" not in os.getenv("PYTHONPATH", ""), reason="runs under `make test-as-mac`"
)

TWICE = """#include <metal_stdlib>
kernel void twice(device float* x, uint i [[thread_position_in_grid]]) { x[i] *= 2; }
"""


def ones(*shape):
    return torch.ones(shape, device=kernels.device())


def test_there_is_only_metal_on_a_device_with_an_index():
    assert kernels.available_backends() == ("metal",) and sys.modules["triton"] is None
    assert (str(kernels.device()), str(ones(1).device)) == ("mps", "mps:0")


def zero_tensor_without_an_index():
    zero = torch._efficientzerotensor(2, device=kernels.device())
    with kernels.runtime.private.changing_zero_tensors():
        zero.set_(ones(2).untyped_storage(), 0, (2,), (1,))


def opcheck_autograd():
    x = ones(2).requires_grad_()
    torch.library.opcheck(torch.ops.aten.sin.default, (x,), test_utils="test_autograd_registration")


def batch_norm_backward():
    x = ones(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    F.batch_norm(x, None, None, training=True).sum().backward()


FAULTS = {
    "making float64": (lambda: torch.ones(2, dtype=torch.float64, device="mps"), "float64"),
    "moving float64": (lambda: torch.ones(2).double().to("mps"), "float64"),
    "widening": (lambda: ones(2).double(), "float64"),
    "complex128": (lambda: ones(2).to(torch.complex128), "float64"),
    "a float64 sum": (lambda: ones(2).sum(dtype=torch.float64), "float64"),
    "mixed operands": (lambda: ones(2) + torch.ones(2), "same device"),
    "a mixed list": (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
    "numpy": (lambda: ones(2).numpy(), "numpy"),
    "a CPU tensor for an op": (lambda: kernels.relu(torch.ones(2)), "cannot take a tensor on cpu"),
    "a CPU tensor for a kernel": (lambda: kernels.compile_metal(TWICE).twice(torch.ones(2)), "CPU"),
    "a device without an index": (zero_tensor_without_an_index, "different device"),
    "opcheck": (opcheck_autograd, "NYI devices"),
    "channels_last batch norm": (batch_norm_backward, "memory format"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_refuses(name):
    fault, words = FAULTS[name]
    with pytest.raises(Exception, match=words):
        fault()


def test_it_takes_cpu_scalars_indices_and_copies():
    x = torch.arange(4.0).to("mps")
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].cpu().tolist() == [2, 6]
    assert torch.add(x, x, out=ones(0)).tolist() == [0, 2, 4, 6]
    kernels.compile_metal(TWICE).twice(x[2:])
    assert x.tolist() == [0, 1, 4, 6]


def test_subnormals_are_stored_but_count_as_zero():
    x = torch.tensor([1e-40]).to("mps")
    assert x.item() > 0 and not (x > 0).item() and kernels.sgn(x).item() == 0
    assert (x.cpu() > 0).item()


def test_pytorchs_relu_loses_nan_and_ours_does_not():
    x = ones(1) * math.nan
    assert x.relu().item() == 0 and kernels.relu(x).isnan().item()


def test_what_compiles_is_kept_for_apples_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("METAL_SOURCES", str(tmp_path / "metal"))
    kernels.compile_metal(TWICE)
    with pytest.raises(SyntaxError):
        kernels.compile_metal(TWICE.replace("float", "double"))
    assert [path.read_text() for path in (tmp_path / "metal").iterdir()] == [TWICE]
