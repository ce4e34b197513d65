"""Write every complete Metal library to a folder, for Apple's compiler: `metal_sources.py DIR`."""

import sys
from pathlib import Path
from unittest import mock

import torch
from op_table import CASES

import op_by_op as kernels
from op_by_op.backends import metal
from op_by_op.elementwise.launches import PLANS


def every_source():
    """Call every op with the compiler replaced by a recorder, so that no GPU is needed."""
    with (
        mock.patch.object(metal, "compiled") as compiled,
        mock.patch.object(metal, "library", metal.library.__wrapped__),  # Without its cache.
        mock.patch.dict(PLANS, clear=True),
        kernels.backend("metal"),
    ):
        for case in CASES:
            inputs = case.inputs(grad=True)
            result = case.ours(*inputs)
            torch.autograd.grad(result, inputs, torch.ones_like(result), allow_unused=True)
        whole = torch.ones(2, 3, dtype=torch.int64, device=kernels.device())
        for op in (kernels.relu, kernels.sgn, lambda x: kernels.clamp(x, 0, 1)):
            op(whole)
        for low, high in [(whole, None), (None, whole), (whole, whole)]:
            kernels.clamp(whole, low, high)
        for tensor in (whole, whole.float(), whole.to(torch.complex64)):
            kernels.copy_(torch.empty_like(whole, dtype=torch.complex64), tensor)
    return sorted({call.args[0] for call in compiled.call_args_list})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for number, source in enumerate(every_source()):
        (folder / f"library_{number}.metal").write_text(source)
