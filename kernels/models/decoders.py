"""The swaps for the decoders of Hugging Face's transformers, which this file never imports.

A norm and a gated MLP are recognised by their attributes, in any model. The other three swaps
depend on more than a small input can show, so they take only the families' own classes.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .probing import SIZES, WIDTH, Call, at_each_size, difference, linear, values
from .swaps import Forward, Swap, takes

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
OPS = ("rms_norm", "add_rms_norm", "rope", "swiglu", "linear_cross_entropy")
_ROTATION = "apply_rotary_pos_emb"


def _eps(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def _without_autocast(x: Tensor) -> Any:
    """Autocast would widen our norm's result, and does not widen one that is spelt out."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _promoted(normed: Tensor, weight: Tensor) -> Tensor:
    return normed.to(torch.promote_types(normed.dtype, weight.dtype))


def _suits(x: Tensor, weight: Tensor) -> bool:
    """Families disagree about the result's dtype if only the weight has 16 bits."""
    agreed = takes(x, weight) and (weight.dtype == x.dtype or weight.dtype.itemsize > 2)
    return agreed and x.shape[-1:] == weight.shape


def norm_forward(norm: Any, x: Tensor) -> Tensor | None:
    weight = norm.weight
    if not _suits(x, weight):
        return None
    with _without_autocast(x):
        return _promoted(ops.rms_norm(x, weight.shape, weight, _eps(norm)), weight)


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(ops.swiglu(gate, up) if takes(gate, up) else mlp.act_fn(gate) * up)


def layer_forward(layer: Any, x: Tensor, *others: Any, **kwargs: Any) -> Tensor | None:
    norm = layer.post_attention_layernorm
    # Some releases checkpoint inside the class's forward. Its norms are still our kernels.
    checkpointed = layer.gradient_checkpointing and layer.training
    if others or checkpointed or not _suits(x, norm.weight):
        return None
    kwargs = {"attention_mask": None, "position_embeddings": None} | kwargs
    attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)
    with _without_autocast(x):
        normed, x = ops.add_rms_norm(attended, x, norm.weight.shape, norm.weight, _eps(norm))
    return x + layer.mlp(_promoted(normed, norm.weight))


def rotate(stock: Forward, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if not takes(q, k, cos, sin) or cos.shape[-1] != q.shape[-1]:
        return stock(q, k, cos, sin)
    pairs = cos.shape[-1] // 2  # The tables hold each value twice.
    cos, sin = cos[:, None, :, :pairs], sin[:, None, :, :pairs]
    return ops.rope(q, cos, sin), ops.rope(k, cos, sin)


def loss_of(hidden: Tensor, head: Any, labels: Tensor, options: dict[str, Any]) -> Tensor:
    """The loss of transformers: each position predicts the next label, and the result is wide."""
    ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    if (targets := options.get("shift_labels")) is None:
        targets = nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
    targets, kind = targets.flatten().to(hidden.device), hidden.device.type
    # With gradient accumulation, Trainer passes the number of labels in all the micro-batches.
    count = (targets != ignored).sum() if count is None else count
    if not isinstance(count, Tensor):
        count = targets.new_full((), count, dtype=torch.float32)
    share = 1 / count.to(hidden.device, torch.promote_types(hidden.dtype, torch.float32))
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    # Nearly every target's gradient is the same number, -share, so its rounding does not average
    # out. As a class weight, the share goes in before that rounding, as it does in PyTorch.
    # In float16 it would underflow, and wider dtypes have no need of it.
    early = dtype == torch.bfloat16
    # Under autocast our op returns a float32 loss, as transformers does with 16-bit weights too.
    with torch.autocast(kind, dtype) if dtype.itemsize == 2 else nullcontext():
        total = ops.linear_cross_entropy(
            hidden.flatten(0, -2),
            head.weight,
            targets,
            linear_bias=head.bias,
            weight=share.expand(len(head.weight)) if early else None,
            reduction="sum",
            ignore_index=ignored,
        )
    # With no label at all, the loss is NaN and the gradients are zero.
    return (total if early else total * share.nan_to_num(posinf=0)) + 0 * share


def _with_loss(model: Any) -> Forward:
    names = list(inspect.signature(model.forward).parameters)
    probed, output_class = model.loss_function, _namespace(model)["CausalLMOutputWithPast"]

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(zip(names, args, strict=False)) | kwargs
        labels, kept = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
        as_dict, head = kwargs.pop("return_dict", None), model.lm_head
        if labels is None or not model.training or not isinstance(kept, int) or kept:
            return None
        if model.loss_function is not probed or not takes(head.weight, head.bias):
            return None
        outputs = model.model(**kwargs, return_dict=True)
        rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        loss = loss_of(outputs["last_hidden_state"], head, labels, kwargs)
        if model.config.return_dict if as_dict is None else as_dict:
            return output_class(loss=loss, logits=None, **rest)
        return loss, None, *rest.values()

    return forward


def _namespace(module: nn.Module) -> dict[str, Any]:
    """Return the globals of the file in which the module's forward was written."""
    return getattr(inspect.unwrap(type(module).forward), "__globals__", {})


def _rebound(function: Any, replacements: dict[str, Any]) -> Forward | None:
    """Copy a function, with its decorators, so that it sees other values for some globals.

    Attention's forward changes with each family and release, so we run its own code with our
    rotation. Assigning to the global itself would change every model in the process.
    Return None if a decorator does not keep the function that it wraps in its closure.
    """
    if not isinstance(function, FunctionType):
        return None
    namespace, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # Under the file's name, Dynamo would look the globals up in the file.
        namespace = {k: v for k, v in namespace.items() if k != "__name__"} | replacements
    elif CellType(inner) in cells and (again := _rebound(inner, replacements)):
        cells = tuple(CellType(again) if cell == CellType(inner) else cell for cell in cells)
    else:
        return None
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Attention(nn.Module):
    """Stands in for attention. Its result shows whether it was given the mask and the tables."""

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        return hidden_states.flip(1) * position_embeddings[0] + attention_mask, None


class _Outputs(dict[str, Any]):
    __getattr__ = dict.get


class _Decoder(nn.Module):
    """Stands in for all the layers below the head."""

    def forward(self, inputs_embeds: Tensor, **_: Any) -> _Outputs:
        return _Outputs(last_hidden_state=inputs_embeds)


def _norm_swap(norm: Any) -> Swap:
    calls = at_each_size(2, 3, len(norm.weight))
    calls.append(((calls[1][0][0].half(),), {}))  # Families disagree about this result's dtype.
    return Swap("rms_norm", norm_forward, partial(difference, norm, norm_forward, calls))


def _mlp_swap(mlp: Any) -> Swap:
    parts = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), linear(WIDTH, WIDTH))
    compare = partial(difference, mlp, mlp_forward, at_each_size(2, 3, WIDTH), parts)
    return Swap("swiglu", mlp_forward, compare, absorbs="act_fn")


def _layer_swap(layer: Any) -> Swap | str:
    norm = layer.post_attention_layernorm
    if not _is_norm(norm):
        return f"its post_attention_layernorm is a {type(norm).__name__}"
    shape = 2, 3, len(norm.weight)
    given = {"attention_mask": values(*shape, seed=2), "position_embeddings": (values(*shape),) * 2}
    calls: list[Call] = [(args, given) for args, _ in at_each_size(*shape)]
    parts = {"self_attn": _Attention(), "mlp": nn.Softsign(), "input_layernorm": nn.Softsign()}
    compare = partial(
        difference, layer, layer_forward, calls, parts | {"gradient_checkpointing": False}
    )
    return Swap("add_rms_norm", layer_forward, compare, absorbs="post_attention_layernorm")


def _attention_swap(attention: Any, model: nn.Module) -> Swap | str:
    # We read half of each table, which is right for the tables that the stock module makes.
    owners = (owner for owner in model.modules() if "rotary_emb" in dict(owner.named_children()))
    tables_from: Any = next((o.rotary_emb for o in owners if attention in o.modules()), None)
    if tables_from is None or not _is_stock(tables_from):
        return "its tables do not come from a stock rotary_emb"
    code = inspect.unwrap(type(attention).forward).__code__
    if _ROTATION not in code.co_names:
        return f"its forward does not call {_ROTATION}"
    stock = _namespace(attention)[_ROTATION]

    def ours(q: Tensor, k: Tensor, *tables: Tensor, **options: Any) -> Any:
        if len(tables) != 2 or options:
            return stock(q, k, *tables, **options)
        return rotate(stock, q, k, *tables)

    def on_angles(function: Forward, _: nn.Module, q: Tensor, k: Tensor, angles: Tensor) -> Any:
        angles = torch.cat([angles, angles], -1)
        return function(q, k, angles.cos(), angles.sin())

    if (forward := _rebound(type(attention).forward, {_ROTATION: ours})) is None:
        return "its class's forward has been wrapped"
    inputs = values(2, 4, 3, WIDTH), values(2, 2, 3, WIDTH, seed=2), values(2, 3, WIDTH // 2)
    old, new = partial(on_angles, stock), partial(on_angles, ours)
    compare = partial(difference, nn.Module(), new, [(inputs, {})], old=old, modes=[True])
    return Swap("rope", forward, compare, trusts=(tables_from,))


def _loss_swap(model: Any) -> Swap | str:
    if type(model.lm_head) is not nn.Linear:
        return f"its lm_head is a {type(model.lm_head).__module__}.{type(model.lm_head).__name__}"
    if getattr(model.loss_function, "__module__", "") != "transformers.loss.loss_utils":
        return "it has a loss_function of its own"
    forward, labels = _with_loss(model), torch.tensor([[3, 0, -100, 8], [1, 1, 5, 2]])
    calls: list[Call] = [
        ((), {"inputs_embeds": values(2, 4, WIDTH, size=size), "labels": labels, **options})
        for size in SIZES[1:]
        for options in ({}, {"num_items_in_batch": 11})
    ]
    parts = {
        "model": _Decoder(),
        "lm_head": linear(WIDTH, 9, bias=model.lm_head.bias is not None),
        "config": SimpleNamespace(vocab_size=9, return_dict=True),
    }

    def loss_from(function: Forward) -> Forward:
        return lambda *args, **kwargs: function(*args, **kwargs).loss

    old = loss_from(type(model).forward)
    compare = partial(difference, model, loss_from(forward), calls, parts, old, modes=[True])
    return Swap("linear_cross_entropy", forward, compare, absorbs="lm_head")


def _is_norm(module: Any) -> bool:
    weight = getattr(module, "weight", None)
    has_eps = any(isinstance(getattr(module, n, None), float) for n in ("variance_epsilon", "eps"))
    named = any(cls.__name__.endswith("RMSNorm") for cls in type(module).__mro__)
    return named and has_eps and isinstance(weight, Tensor) and weight.dim() == 1


def _is_stock(module: nn.Module) -> bool:
    files = [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]
    return _namespace(module).get("__name__") in files


def find(module: nn.Module, model: nn.Module) -> Swap | str | None:
    """Return the module's swap, or the reason to leave it, or None if it is not such a module."""
    children = dict(module.named_children()).keys()
    if _is_norm(module) or children >= {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        if len(inspect.signature(module.forward).parameters) != 1:
            return "its forward takes more than one input"
        return _norm_swap(module) if _is_norm(module) else _mlp_swap(module)
    makers: list[tuple[set[str], Callable[[Any], Swap | str]]] = [
        ({"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}, _layer_swap),
        ({"q_proj", "k_proj", "v_proj", "o_proj"}, partial(_attention_swap, model=model)),
        ({"model", "lm_head"}, _loss_swap),
    ]
    for names, make in makers:
        if children >= names:
            if not _is_stock(module):
                return "its forward is not that of transformers' Llama, Mistral, Qwen2 or Qwen3"
            return make(module)
    return None
