"""Compare a module's own forward with a swap's, on a small input.

Both run on a copy of the module, in float32 and with random parameters. Real ones would hide too
much: a new norm's weight is all ones, and bfloat16 rounds a small change away. The copy also lets
the model be anywhere, even on the meta device, and leaves its hooks and gradients alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.choice import device
from ..runtime.private import members_of
from .swaps import Forward

Call = tuple[tuple[Any, ...], dict[str, Any]]

WIDTH = 16  # Of a stand-in, wherever the module's own size does not matter.
SIZES = (1e-3, 1.0, 30.0)  # Small inputs show a norm's eps, and large ones a clamp or a cap.
TOLERANCE = 1e-4


def values(*shape: int, size: float = 1.0, seed: int = 0) -> Tensor:
    """Return normal random numbers, without moving PyTorch's own generator."""
    generator = torch.Generator().manual_seed(seed)
    return size * torch.randn(shape, generator=generator, dtype=torch.float32)


def at_each_size(*shape: int) -> list[Call]:
    return [((values(*shape, size=size),), {}) for size in SIZES]


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    """Return a stand-in for a large layer. Its copy will get the parameters."""
    return nn.Linear(inputs, outputs, bias, device="meta")


def difference(
    module: nn.Module,
    new: Forward,
    calls: Sequence[Call],
    parts: Mapping[str, Any] = {},
    old: Forward | None = None,
    modes: Iterable[bool] = (True, False),
) -> str | None:
    """Say how `new` differs from the module's forward, or from `old`, or return None.

    `parts` replaces attributes of the copy, such as a large child. `modes` are the values of
    `training` to try. Results, gradients and buffers are compared.
    """
    forwards = {"its own forward": old or type(module).forward, "the swap": new}
    for training in modes:
        for call in calls:
            found = []
            for who, forward in forwards.items():
                try:
                    with _plain_surroundings():
                        twin = _copy(module, parts, torch.Generator().manual_seed(0))
                        found.append(_run(forward, twin.train(training), call))
                except (torch.OutOfMemoryError, torch.AcceleratorError):
                    raise
                except Exception as error:
                    return f"on a small input, {who} raises {type(error).__name__}: {error}"
            if problem := _compare(*found):
                return f"on a small input, {problem}"
    return None


@contextmanager
def _plain_surroundings() -> Iterator[None]:
    """Record gradients and compute in full float32, whatever the caller has chosen."""
    where = device()
    products: Any = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for settings in products:
            stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
            settings.fp32_precision = "ieee"
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(where.type, enabled=False))
        # Both forwards draw the same random numbers, and the program later draws them again.
        gpus = [] if where.type == "cpu" else [where]
        stack.enter_context(torch.random.fork_rng(gpus, device_type=where.type))
        yield


def _copy(module: nn.Module, parts: Mapping[str, Any], generator: torch.Generator) -> nn.Module:
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)  # It starts with no hooks, parameters or children.
    plain = {k: v for k, v in vars(module).items() if k not in vars(twin) and k != "forward"}
    vars(twin).update(plain)
    buffers = dict(module.named_buffers(recurse=False))
    for name, part in (members_of(module) | dict(parts)).items():
        if isinstance(part, nn.Module):
            part = _copy(part, {}, generator)
        elif name in buffers:
            dtype = torch.float32 if part.is_floating_point() else part.dtype
            part = nn.Buffer(part.to(device(), dtype, copy=True))
        elif isinstance(part, Tensor):
            drawn = torch.rand(part.shape, generator=generator, dtype=torch.float32)
            drawn = drawn + 0.5 if part.dim() < 2 else (drawn - 0.5) * 4 / part[0].numel() ** 0.5
            part = nn.Parameter(drawn.to(device()))
        setattr(twin, name, part)
    return twin


def _run(forward: Forward, twin: nn.Module, call: Call) -> dict[str, Tensor]:
    where = device()
    leaves = dict(twin.named_parameters())

    def placed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(placed, value))
        if not isinstance(value, Tensor):
            return value
        value = value.detach().to(where, copy=True)
        if not value.is_floating_point():
            return value
        leaves[f"input {sum(name.startswith('input ') for name in leaves)}"] = value
        return value.requires_grad_().clone()  # A module may write to its input.

    args, kwargs = placed(call[0]), {name: placed(value) for name, value in call[1].items()}
    result = forward(twin, *args, **kwargs)
    results = [result] if isinstance(result, Tensor) else list(result or ())
    found = {f"result {i}": t for i, t in enumerate(results) if isinstance(t, Tensor)}
    if outputs := [t for t in found.values() if t.requires_grad]:
        incoming = [values(*t.shape, seed=1).to(t) for t in outputs]
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), incoming, materialize_grads=True
        )
        found |= {f"the gradient of {n}": g for n, g in zip(leaves, gradients, strict=True)}
    return found | {f"the buffer {name}": buffer for name, buffer in twin.named_buffers()}


def _compare(old: dict[str, Tensor], new: dict[str, Tensor]) -> str | None:
    if not old or old.keys() != new.keys():
        return "the swap does not return the same tensors"
    for name, want in old.items():
        got = new[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return (
                f"{name} is {want.dtype} {list(want.shape)}, "
                f"and the swap's {got.dtype} {list(got.shape)}"
            )
        # One input of 16 bits leaves its rounding in all that comes after it.
        rounded = any(t.itemsize == 2 for t in old.values())
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        gap, size = (got - want).norm().item(), want.norm().item()
        if not gap <= (0.03 if rounded else TOLERANCE) * size:  # This also catches NaN.
            return f"the swap changes {name} by {gap / (size or gap):.2g} of its size"
    return None
