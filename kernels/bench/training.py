"""The model rows: one training step with AdamW."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.patching import patched
from ..ops import swiglu
from ..ops.bench_types import Draw
from .measure import compiled
from .models import Llama, MobileNet, silu_gate
from .results import Timing
from .timing import Timer

# The loss and the gradient's norm at the first step. Single gradients are no use here: through
# batch norms in bfloat16, two right implementations can differ widely.
Fingerprint = tuple[float, float]
TOLERANCES = (0.01, 0.1)


@dataclass
class Trainer:
    """A model with its optimizer and one batch. `loss(*batch)` runs inside `block()`."""

    model: torch.nn.Module
    loss: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer
    batch: tuple[Tensor, ...]
    block: Callable[[], AbstractContextManager[object]]

    def backward(self) -> Tensor:
        self.optimizer.zero_grad()
        with self.block():
            loss = self.loss(*self.batch)
        loss.backward()
        return loss.detach()

    def step(self) -> Tensor:
        loss = self.backward()
        self.optimizer.step()
        return loss

    def fingerprint(self) -> Fingerprint:
        loss = self.backward().item()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return loss, torch.nn.utils.get_total_norm(gradients).item()

    def held_bytes(self) -> int:
        state = [t for moments in self.optimizer.state.values() for t in moments.values()]
        held = [*self.batch, *self.model.parameters(), *self.model.buffers(), *state]
        return sum(tensor.nbytes for tensor in held)


def plain_trainer(name: str, implementation: str, draw: Draw) -> Trainer:
    """Train one of models.py under bfloat16 autocast, with PyTorch's AdamW. Ours is `patched`."""

    @contextmanager
    def block() -> Iterator[None]:
        redirecting = patched() if implementation.startswith("ours") else nullcontext()
        with redirecting, torch.autocast(draw.device.type, torch.bfloat16):
            yield

    torch.manual_seed(0)
    size = draw.size
    model: torch.nn.Module
    with draw.device:
        if name == "llama":
            gate = swiglu if implementation == "ours+swiglu" else silu_gate
            model = Llama(size(32000), size(2048), 2, size(2048) // size(128), size(5632), gate)
            inputs, targets = torch.randint(size(32000), (2, size(4), size(2048)))
        else:
            model = MobileNet(size(1000), [size(n) for n in (16, 40, 112, 160)], size(1280))
            side = 7 * size(32)  # Four halvings must leave more than one pixel.
            inputs = torch.randn(size(256), side, side, 3).permute(0, 3, 1, 2)
            targets = torch.randint(size(1000), (size(256),))
    loss = compiled(model) if implementation == "compile" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return Trainer(model, loss, optimizer, (inputs, targets), block)


def measure_step(trainer: Trainer, want: Fingerprint, timer: Timer) -> Timing:
    got = trainer.fingerprint()
    if not all(abs(a - b) <= t * abs(b) for a, b, t in zip(got, want, TOLERANCES, strict=True)):
        return Timing(problem=f"wrong result: loss and gradient norm are {got}, not {want}")
    microseconds, method = timer.step_time(trainer.step)
    trainer.optimizer.zero_grad()
    added = timer.peak_bytes(trainer.step)
    return Timing(microseconds, method, None if added is None else added + trainer.held_bytes())
