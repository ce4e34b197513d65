"""`python -m op_by_op.bench.study FILE` takes the stock Llama's training step apart, on CUDA."""

import argparse
import gc
import json
import re
import sys
from collections import Counter
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ..ops.bench_types import Draw
from ..runtime.choice import device
from . import results
from .stock import batches, stock_trainer
from .timing import CudaTimer, quiet
from .training import Trainer, measure_step

RECORDED = results.RECORDED.with_name("h100_study.json")
SWAPS = ("rms_norm", "add_rms_norm", "rope", "swiglu", "embedding", "linear_cross_entropy")
STEPS = 200

# The first pattern that is found in the name of one of PyTorch's kernels gives its kind.
KINDS = {
    "attention": "sdpa|flash|fmha|cudnn",
    "products": "nvjet|gemm|cutlass|splitK",
    "optimizer": "Adam|multi_tensor",
    "softmax and loss": "SoftMax|nll_loss",
    "copies and casts": "copy|Copy|Memcpy",
    "other": "",
}


@cache
def recorded() -> dict[str, Any]:
    return json.loads(RECORDED.read_bytes())


def by_kind(times: dict[str, float]) -> dict[str, int]:
    """Add the times up by KINDS. A kernel is ours if a Triton function of ours has its name.

    An elementwise kernel's name is that of its op, and then that of its traversal.
    """
    package = results.__name__.rsplit(".", 2)[0]
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]
    ours = {name for module in modules for name, f in vars(module).items() if hasattr(f, "warmup")}
    totals: Any = Counter()
    for name, time in times.items():
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))
        totals["ours" if name in ours or name.rpartition("_")[2] in ours else kind] += time
    return {kind: round(time) for kind, time in totals.items()}


def unmasked() -> str:
    """Register and name the same attention without its mask, which leaves it `is_causal=True`.

    Some releases of transformers build that mask only under torch.compile, which slows attention.
    """
    interface = import_module("transformers").AttentionInterface
    interface.register("unmasked", interface()["sdpa"])
    return "unmasked"


def study(timer: CudaTimer) -> dict[str, Any]:
    def fresh(implementation: str, ops: Any = None, **settings: Any) -> Trainer:
        gc.collect()
        return stock_trainer("llama", implementation, draw, ops, **settings)

    def cost(trainer: Trainer) -> dict[str, Any]:
        timing = measure_step(trainer, want, timer)
        if timing.problem:
            raise RuntimeError(timing.problem)
        return {"microseconds": round(timing.microseconds or 0), "peak_bytes": timing.peak_bytes}

    def losses(trainer: Any) -> list[float]:
        found = []
        for tokens in islice(batches(trainer.model.config.vocab_size, draw), STEPS):
            trainer.batch = (tokens,)
            found.append(trainer.step())
        return [round(loss, 6) for loss in torch.stack(found).tolist()]

    def profile(trainer: Trainer) -> dict[str, int]:
        trainer.step()
        return by_kind(timer.kernel_times(trainer.step, calls=3))

    draw = Draw(timer.device, "bfloat16")
    want = fresh("eager").fingerprint()
    # Each rung adds one swap to those before it, and the last changes the optimizer.
    rungs = {name: cost(fresh("ours", SWAPS[:i])) for i, name in enumerate(("eager", *SWAPS))}
    return {
        "rungs": rungs | {"AdamW": cost(fresh("ours"))},
        "settings": {
            "ours, no cache": cost(fresh("ours", use_cache=False)),
            "compile, no mask": cost(fresh("compile", attn_implementation=unmasked())),
        },
        "losses": {name: losses(fresh(name)) for name in ("eager", "compile", "ours")},
        # The profiler comes last, because it slows launches down once it has been used.
        "profiles": {name: profile(fresh(name)) for name in ("eager", "ours", "ours+all")},
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m op_by_op.bench.study", description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    if device().type != "cuda":
        parser.error("this needs Triton and an NVIDIA GPU")
    machine = results.for_this_machine(device())
    found = {"hardware": machine.hardware, "versions": machine.versions, "date": machine.date}
    with quiet():
        found |= study(CudaTimer(device()))
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
