"""How softmax and log_softmax are checked, tested and timed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..bench_types import BOTH, Bench, Peer, dense
from ..case_types import REALS, Call, Check, Family, Memory, OpInfo, Rowwise, floats, passing

PEERS = [
    Peer("flaggems", "softmax", lambda gems, g, x, y: gems.softmax_backward(g, y, -1, x.dtype)),
    Peer("liger", lambda liger, x, dim: liger.liger_softmax(x)),
]
LOG_PEERS = [
    Peer(
        "flaggems",
        "log_softmax",
        lambda gems, g, x, y: gems.log_softmax_backward(g, y, -1, x.dtype),
    )
]


def shaped(case: str, rows: int, width: int, **fields: Any) -> Bench:
    return Bench("softmax", case, lambda d: (d(rows, width), -1), F.softmax, peers=PEERS, **fields)


CASES = Family(
    twins={"softmax": F.softmax, "log_softmax": F.log_softmax},
    checks=[
        Check("softmax", "", passing(-1)),
        Check("softmax", "dim 0", passing(0), floats((67, 5)), brief=True),
        Check("log_softmax", "", passing(-1)),
    ],
    calls=[
        Call("softmax", lambda m, x: m.softmax(x, 0)),
        Call("log_softmax", lambda m, x: m.log_softmax(x, -1)),
    ],
    representatives=["softmax"],
    bench=[
        dense(
            "softmax",
            lambda d: (d(d.rows, d.width), -1),
            F.softmax,
            peers=PEERS,
            rungs=("three_passes", "online", "in_registers"),
        ),
        dense("log_softmax", lambda d: (d(d.rows, d.width), -1), F.log_softmax, peers=LOG_PEERS),
        shaped("long_rows", 1024, 131072, kinds=BOTH, rungs=("three_passes", "online")),
        shaped("one_long_row", 1, 151936, dtypes=("float32",), rungs=("online", "split_rows")),
        shaped("few_long_rows", 8, 151936, dtypes=("float32",), rungs=("online", "split_rows")),
        shaped("short_rows", 2**20, 8, dtypes=("float32",), rungs=("in_registers", "many_rows")),
    ],
    opinfo=[
        OpInfo("softmax", "softmax"),
        OpInfo("log_softmax", "log_softmax"),
        OpInfo("softmax", "softmax.with_dtype", REALS),
        OpInfo("log_softmax", "log_softmax.with_dtype", REALS),
    ],
    rowwise=[
        Rowwise("softmax", lambda m, x: m.softmax(x, 1)),
        Rowwise("log_softmax", lambda m, x: m.log_softmax(x, 1)),
    ],
    memory=[Memory("softmax", 2, lambda m, x, w: m.softmax(x, 1))],
    spellings={
        "softmax": [
            lambda x: F.softmax(x, dim=0),
            lambda x: torch.softmax(x, 1, torch.float32),
            lambda x: x.softmax(dim=-1, dtype=torch.float32),
            lambda x: torch.special.softmax(x, 0),
            nn.Softmax(1),
        ],
        "log_softmax": [
            lambda x: F.log_softmax(x, 0),
            lambda x: torch.log_softmax(x, 1),
            lambda x: x.log_softmax(0),
            lambda x: torch.special.log_softmax(x, dim=0),
            nn.LogSoftmax(1),
        ],
    },
)
