"""How glu is checked, tested and timed."""

import torch.nn.functional as F
from torch import nn

from ..bench_types import Peer, dense
from ..case_types import Call, Check, Family, Memory, OpInfo, passing

GEMS = Peer("flaggems", "glu", lambda gems, grad, x, y: gems.glu_backward(grad, x))

CASES = Family(
    twins={"glu": F.glu},
    checks=[Check("glu"), Check("glu", "dim 0", passing(0), brief=True)],
    calls=[Call("glu", lambda m, x: m.glu(x, 0), ((4, 3),))],
    representatives=["glu"],
    bench=[dense("glu", lambda d: (d(d.rows, 2 * d.width),), F.glu, peers=[GEMS])],
    opinfo=[OpInfo("glu")],
    memory=[Memory("glu", 1.5, lambda m, x, w: m.glu(x))],
    spellings={"glu": [F.glu, nn.GLU(1)]},
)
