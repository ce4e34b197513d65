"""The model rows: one training step with AdamW, under bfloat16 autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..ops import swiglu
from ..ops.bench_types import Draw
from ..patching import patched
from .measure import compiled
from .models import Llama, MobileNet, silu_gate
from .results import Timing
from .timing import Timer

# The loss and the gradient's norm at the first step. Single gradients are no use here: through
# batch norms in bfloat16, two right implementations can differ widely.
Fingerprint = tuple[float, float]
TOLERANCES = (0.01, 0.1)


class Trainer:
    """A model with its batch and optimizer, the same for every implementation."""

    def __init__(self, model: str, implementation: str, draw: Draw) -> None:
        self.device = draw.device
        self.block: Callable[[], AbstractContextManager[object]] = nullcontext
        if implementation.startswith("ours"):
            self.block = patched
        fused = implementation == "ours+swiglu"
        gate = swiglu if fused else silu_gate
        torch.manual_seed(0)
        size = draw.size
        self.model: torch.nn.Module
        with draw.device:
            if model == "llama":
                self.model = Llama(
                    size(32000), size(2048), 2, size(2048) // size(128), size(5632), gate
                )
                self.inputs, self.targets = torch.randint(size(32000), (2, size(8), size(1024)))
            else:
                self.model = MobileNet(
                    size(1000), [size(n) for n in (16, 40, 112, 160)], size(1280)
                )
                side = 7 * size(32)  # Four halvings must leave more than one pixel.
                self.inputs = torch.randn(size(256), side, side, 3).permute(0, 3, 1, 2)
                self.targets = torch.randint(size(1000), (size(256),))
        self.loss = compiled(self.model) if implementation == "compile" else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def backward(self) -> Tensor:
        self.optimizer.zero_grad()
        with self.block(), torch.autocast(self.device.type, torch.bfloat16):
            loss = self.loss(self.inputs, self.targets)
        loss.backward()
        return loss.detach()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()

    def fingerprint(self) -> Fingerprint:
        loss = self.backward().item()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return loss, torch.nn.utils.get_total_norm(gradients).item()

    def held_bytes(self) -> int:
        state = [t for moments in self.optimizer.state.values() for t in moments.values()]
        held = [self.inputs, self.targets, *self.model.parameters(), *self.model.buffers(), *state]
        return sum(tensor.nbytes for tensor in held)


def measure_step(trainer: Trainer, want: Fingerprint, timer: Timer) -> Timing:
    got = trainer.fingerprint()
    if not all(abs(a - b) <= t * abs(b) for a, b, t in zip(got, want, TOLERANCES, strict=True)):
        return Timing(problem=f"wrong result: loss and gradient norm are {got}, not {want}")
    microseconds, method = timer.step_time(trainer.step)
    trainer.optimizer.zero_grad()
    added = timer.peak_bytes(trainer.step)
    return Timing(microseconds, method, None if added is None else added + trainer.held_bytes())
