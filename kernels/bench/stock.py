"""The rows of stock models: transformers' own classes in bfloat16, with four of their layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..models.fusing import fuse
from ..models.patching import patched
from ..ops import AdamW
from ..ops.bench_types import Draw
from .measure import compiled
from .training import Trainer

# The family, the vocabulary, the MLP's width and the head size, of Llama 3.2 1B and Qwen3 1.7B.
# Both are 2,048 wide and have 8 heads of keys. Every other setting is the class's default, so the
# last layer has a weight of its own.
SHAPES = {"llama": ("Llama", 128256, 8192, 64), "qwen": ("Qwen3", 151936, 6144, 128)}


def stock_model(name: str, draw: Draw, **settings: Any) -> Any:
    transformers, size = import_module("transformers"), draw.size
    family, vocabulary, hidden, head = SHAPES[name]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=size(vocabulary),
        hidden_size=size(2048),
        intermediate_size=size(hidden),
        num_hidden_layers=1 if draw.limit else 4,
        num_attention_heads=size(2048 // head),
        num_key_value_heads=size(8),
        head_dim=size(head),
        **settings,
    )
    torch.manual_seed(0)
    with draw.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=draw.dtype).train()


def batches(vocabulary: int, draw: Draw) -> Iterator[Tensor]:
    """Yield tokens drawn by Zipf's law. Half are replaced by the previous draw plus 1."""
    generator = torch.Generator(draw.device).manual_seed(0)
    shape = draw.size(4), draw.size(2048)
    while True:
        uniform, coin = torch.rand(2, *shape, generator=generator, device=draw.device)
        tokens = (vocabulary**uniform).long() - 1
        yield torch.where(coin < 0.5, (tokens.roll(1, 1) + 1) % vocabulary, tokens)


def _apply_liger(model: Any) -> Callable[[], AbstractContextManager[object]]:
    """Liger also changes the model's source module, so return a block that confines that."""
    names = vars(import_module(type(model).__module__))
    library = import_module("liger_kernel.transformers")
    before = dict(names)
    getattr(library, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    changed = {name: value for name, value in names.items() if before.get(name) is not value}
    names.update(before)
    return partial(mock.patch.dict, names, changed)


def stock_trainer(
    name: str, implementation: str, draw: Draw, ops: Sequence[str] | None = None, **settings: Any
) -> Trainer:
    """Ours is `fuse` with our AdamW. With `ops`, it is those swaps with PyTorch's fused AdamW."""
    model = stock_model(name, draw, **settings)
    block: Callable[[], AbstractContextManager[object]] = nullcontext
    if ours := implementation.startswith("ours"):
        fuse(model, ops)
    if implementation == "ours+all":
        block = partial(patched, "all")
    if implementation == "liger":
        block = _apply_liger(model)

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    optimizer = AdamW if ours and ops is None else partial(torch.optim.AdamW, fused=True)
    return Trainer(
        model,
        compiled(loss) if implementation.endswith("compile") else loss,
        optimizer(model.parameters(), lr=1e-4),
        (next(batches(model.config.vocab_size, draw)),),
        block,
    )
