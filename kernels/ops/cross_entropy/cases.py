"""How cross_entropy is checked, tested and timed."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bench_types import BOTH, Bench, Draw, Peer, dense
from ..case_types import Call, Check, Family, OpInfo, Rowwise, floats, passing

PEERS = [Peer("flaggems", "cross_entropy_loss"), Peer("liger", "liger_cross_entropy")]
LADDER: dict[str, Any] = {
    "rungs": ("stored", "rebuilt", "peeled"),  # `blockwise` changes only backward.
    "backward_rungs": ("stored", "rebuilt", "blockwise", "peeled"),
}


def logits(d: Draw, rows: int, classes: int) -> tuple[Tensor, Tensor]:
    x = d(rows, classes)
    return x, torch.randint(x.shape[1], (len(x),), device=d.device, generator=d.generator)


def shaped(case: str, rows: int, classes: int, **fields: Any) -> Bench:
    make = partial(logits, rows=rows, classes=classes)
    return Bench("cross_entropy", case, make, F.cross_entropy, BOTH, peers=PEERS, **fields)


def labelled(rows: int, classes: int) -> tuple[Tensor, ...]:
    target = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    target[1] = -100  # The default ignore_index.
    return (*floats((rows, classes)), target)


def labels(x: Tensor) -> Tensor:
    """Class indices for the logits `x`, among them 0, which some calls ignore."""
    if x.dim() == 1:
        return torch.ones((), dtype=torch.int64, device=x.device)
    rows = x.select(1, 0)
    return (torch.arange(rows.numel(), device=x.device) % x.shape[1]).view(rows.shape)


def weighted(m: Any, x: Tensor) -> Tensor:
    weight = 1 + torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
    return m.cross_entropy(
        x, labels(x), weight, ignore_index=0, reduction="none", label_smoothing=0.1
    )


CASES = Family(
    twins={"cross_entropy": F.cross_entropy},
    checks=[
        Check("cross_entropy", inputs=labelled(13, 67)),
        Check("cross_entropy", "wide", passing(reduction="none"), labelled(3, 8193), brief=True),
    ],
    calls=[
        Call("cross_entropy", lambda m, x: m.cross_entropy(x, labels(x))),
        Call(
            "cross_entropy_one_row",
            lambda m, x: m.cross_entropy(x, labels(x), reduction="sum"),
            ((4,),),
        ),
        Call("cross_entropy_weighted", weighted, ((2, 3, 2),)),
        Call(
            "cross_entropy_probabilities",
            lambda m, x, p, w: m.cross_entropy(x, p.sigmoid(), w.sigmoid()),
            ((2, 3), (2, 3), (3,)),
        ),
    ],
    representatives=["cross_entropy"],
    bench=[
        dense(
            "cross_entropy",
            lambda d: logits(d, d.width, 32 if d.small else 128256),
            F.cross_entropy,
            peers=PEERS,
            **LADDER,
        ),
        shaped("odd_vocabulary", 8192, 50257, **LADDER),
        shaped("few_long_rows", 8, 151936, **LADDER),
        shaped("short_rows", 2**20, 10),
    ],
    opinfo=[OpInfo("cross_entropy")],
    rowwise=[
        Rowwise(
            "cross_entropy", lambda m, x, t: m.cross_entropy(x, t, reduction="none"), ("classes",)
        ),
        Rowwise(
            "cross_entropy_smoothed",
            lambda m, x, t: m.cross_entropy(x, t, label_smoothing=0.2),
            ("classes",),
        ),
        Rowwise(
            "cross_entropy_probabilities",
            lambda m, x, p: m.cross_entropy(x, p / x.shape[1]),
            ("like_x",),
        ),
    ],
    spellings={
        "cross_entropy": [
            lambda x: F.cross_entropy(x, labels(x), ignore_index=1),
            lambda x: nn.CrossEntropyLoss(label_smoothing=0.1)(x, labels(x)),
        ]
    },
)
