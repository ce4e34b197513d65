"""How hardshrink and softshrink are checked, tested and timed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bench_types import dense, gems_forward, vector
from ..case_types import EXACT, Call, Check, Family, OpInfo, passing


def rounded_softshrink(input: Tensor, lambd: float) -> Tensor:
    """Round lambda to the dtype as CUDA does. The CPU's kernel does so only from PyTorch 2.14."""
    return F.softshrink(input, torch.tensor(lambd, dtype=input.dtype).item())


CASES = Family(
    twins={"hardshrink": F.hardshrink, "softshrink": F.softshrink},
    checks=[
        Check("hardshrink", call=passing(0.3), kinks=(-0.3, 0.3), tolerance=EXACT),
        Check("softshrink", call=passing(0.3), kinks=(-0.3, 0.3), reference=rounded_softshrink),
    ],
    calls=[
        Call("hardshrink", lambda m, x: m.hardshrink(x, 0.8)),
        Call("softshrink", lambda m, x: m.softshrink(x, 0.8)),
    ],
    representatives=["softshrink"],
    bench=[
        dense(
            "hardshrink",
            vector(),
            F.hardshrink,
            peers=[gems_forward("hardshrink", experimental=True)],
        ),
        dense("softshrink", vector(), F.softshrink, peers=[gems_forward("softshrink")]),
    ],
    opinfo=[OpInfo("hardshrink"), OpInfo("softshrink")],
    spellings={
        "hardshrink": [F.hardshrink, lambda x: x.hardshrink(lambd=1.0), nn.Hardshrink(1.0)],
        "softshrink": [F.softshrink, nn.Softshrink(1.0)],
    },
)
