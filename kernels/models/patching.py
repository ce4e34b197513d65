"""`kernels.patched`: send a model's own calls to our kernels."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .. import ops
from ..ops.linear_cross_entropy.products import own_products
from ..runtime.launching import this_thread
from ..runtime.private import FakeTensor
from ..runtime.recomputation import restore_in_checkpoints
from ..runtime.sharding import is_distributed

Twin = tuple[str, Callable[..., torch.Tensor]]
_PLAIN = {torch.Tensor, torch.nn.Parameter, FakeTensor}
# What a block with no argument redirects. Programs rely on it, so a new op does not join it.
_DEFAULT = (
    *("celu", "clamp", "clamp_max", "clamp_min", "contiguous", "copy_", "cross_entropy", "elu"),
    *("gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "huber_loss", "layer_norm"),
    *("leaky_relu", "log_softmax", "relu", "rms_norm", "selu", "sgn", "silu", "softmax"),
    "softshrink",
)
_COMPILED = "kernels.patched does nothing under torch.compile: call our ops by name there"


@cache
def _twins() -> dict[Any, Twin]:
    """Map each of PyTorch's spellings of an op to the op's name and our function."""
    twins: dict[Any, Twin] = {}

    def add(spelling: str, name: str, ours: Callable[..., torch.Tensor]) -> None:
        for home in (F, torch, torch.Tensor, torch.special):
            if callable(theirs := getattr(home, spelling, None)):
                twins[theirs] = name, ours

    def in_place(ours: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, **kwargs: ours(*args, **kwargs, inplace=True)

    for name in ops.__all__:
        add(name, name if name == "copy_" else name.removesuffix("_"), getattr(ops, name))
    for name in ("relu", "leaky_relu", "elu", "celu", "selu"):
        add(f"{name}_", name, in_place(getattr(ops, name)))
    add("__matmul__", "matmul", ops.matmul)
    add("clip", "clamp", ops.clamp)
    add("clip_", "clamp", ops.clamp_)

    # Outside torch.nn.functional, these have other parameters.
    def with_dtype_third(ours: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda input, dim, dtype=None: ours(input, dim, dtype=dtype)

    for name in ("softmax", "log_softmax"):
        for home in (torch, torch.Tensor, torch.special):
            twins[getattr(home, name)] = name, with_dtype_third(getattr(ops, name))

    def without_sixth(flag: str, ours: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(*args: Any, **kwargs: Any) -> torch.Tensor:
            kwargs.pop(flag, None)
            return ours(*args[:5], **kwargs)

        return call

    def batch_norm(
        input: torch.Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any,
        training: bool, momentum: float, eps: float, cudnn_enabled: bool,
    ) -> torch.Tensor:  # fmt: skip
        options = training, momentum, eps
        return ops.batch_norm(input, running_mean, running_var, weight, bias, *options)

    def copy_(dst: torch.Tensor, src: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        return ops.copy_(dst, src)

    def embedding(
        weight: torch.Tensor,
        indices: torch.Tensor,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> torch.Tensor:
        padding = padding_idx if 0 <= padding_idx < len(weight) else None  # -1 is not the last row.
        return ops.embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)

    twins[torch.embedding] = "embedding", embedding

    def linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> torch.Tensor:
        return ops.linear_cross_entropy(*args, **kwargs)  # The options only choose an algorithm.

    add("linear_cross_entropy", "linear_cross_entropy", linear_cross_entropy)
    twins[torch.layer_norm] = "layer_norm", without_sixth("cudnn_enable", ops.layer_norm)
    twins[torch.group_norm] = "group_norm", without_sixth("cudnn_enabled", ops.group_norm)
    twins[torch.batch_norm] = "batch_norm", batch_norm
    twins[torch.Tensor.copy_] = "copy_", copy_
    return twins


class Calls:
    """How many calls of each op ran `ours`, and how many went to `pytorch`, with the `reasons`.

    `no_launch` counts those among `ours` that needed no kernel.
    """

    def __init__(self) -> None:
        self.ours: Counter[str] = Counter()
        self.no_launch: Counter[str] = Counter()
        self.pytorch: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}

    def __repr__(self) -> str:
        no_launch = f", no_launch={dict(self.no_launch)}" if self.no_launch else ""
        return f"Calls(ours={dict(self.ours)}, pytorch={dict(self.pytorch)}{no_launch})"


def _chosen(names: str | Iterable[str] | None) -> dict[Any, Twin]:
    """Return the part of `_twins` that the argument of `patched` asks for."""
    if names is None:
        return _twins_of(_DEFAULT)
    if names == "all":
        return _twins()
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f'patched: ops must be "all" or a list of names, not {names!r}')
    return _twins_of(tuple(names))


@cache
def _twins_of(names: tuple[str, ...]) -> dict[Any, Twin]:
    known = {name for name, _ in _twins().values()}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"patched cannot redirect {unknown}. It knows {', '.join(sorted(known))}.")
    return {theirs: twin for theirs, twin in _twins().items() if twin[0] in names}


@torch.compiler.assume_constant_result  # Dynamo then runs it while it traces.
def _say_that_it_is_compiled() -> None:
    if _blocks.innermost:
        _blocks.innermost.calls.reasons["torch.compile"] = _COMPILED
    warnings.warn(_COMPILED, stacklevel=1)


class _Redirect(TorchFunctionMode):
    """Sees each call of PyTorch's Python API on this thread, though not the calls inside it."""

    def __init__(self, calls: Calls, twins: dict[Any, Twin]) -> None:
        super().__init__()
        self.calls, self.twins = calls, twins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            _say_that_it_is_compiled()
            return func(*args, **kwargs)
        if func not in self.twins:
            return func(*args, **kwargs)
        (name, ours), launches = self.twins[func], this_thread.launches
        try:
            if _has_subclass(types, (*args, *kwargs.values())):
                raise NotImplementedError("tensor subclasses bring their own kernels")
            result = ours(*args, **kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as refusal:
            # Our ops refuse before they write. If the call is simply wrong, PyTorch says so next.
            self.calls.reasons[name] = str(refusal)
        else:
            self.calls.ours[name] += 1
            if this_thread.launches == launches:
                self.calls.no_launch[name] += 1
            return result
        self.calls.pytorch[name] += 1
        return func(*args, **kwargs)


def _has_subclass(types: Iterable[type], arguments: Iterable[Any]) -> bool:
    # A subclass that works through `__torch_dispatch__` alone is not among a mode's `types`.
    return not _PLAIN.issuperset(types) or any(
        type(t) not in _PLAIN and isinstance(t, torch.Tensor) and not is_distributed(t)
        for t in arguments
    )


class _Blocks(threading.local):
    innermost: _Redirect | None = None


_blocks = _Blocks()


@contextmanager
def _redirecting(mode: _Redirect) -> Iterator[None]:
    outer, _blocks.innermost = _blocks.innermost, mode
    were_own, own_products.on = own_products.on, own_products.on or F.linear in mode.twins
    try:
        with mode:
            yield
    finally:
        _blocks.innermost, own_products.on = outer, were_own


def _present_block() -> Callable[[], AbstractContextManager[None]]:
    """A checkpoint must recompute with our ops too, which save other tensors than PyTorch's."""
    return nullcontext if _blocks.innermost is None else partial(_redirecting, _blocks.innermost)


@contextmanager
def patched(ops: str | Iterable[str] | None = None) -> Iterator[Calls]:
    """Inside a `with` block, run PyTorch's own calls to our ops on our kernels, in any model.

    Functions, modules, Tensor methods and in-place forms are all redirected, on this thread.
    With no argument, that goes for the elementwise ops, the copies, `huber_loss`, `cross_entropy`,
    the softmaxes, `layer_norm` and `rms_norm`. `ops="all"` adds every other op that PyTorch has
    too, such as the matrix products and attention. `ops=["linear", "gelu"]` takes only those.
    While `linear` is redirected, the products inside `linear_cross_entropy` are ours as well.

    A call that we do not support goes to PyTorch. The block yields an object that counts calls by
    op, in the Counters `calls.ours` and `calls.pytorch`, and `calls.reasons` says why it passed one
    on. `calls.no_launch` counts those of ours that needed no kernel, such as `contiguous` on a
    contiguous tensor. Code under `torch.compile` is left alone, with a warning when it is compiled.
    """
    calls = Calls()
    if torch.compiler.is_compiling():
        _say_that_it_is_compiled()
        calls.reasons["torch.compile"] = _COMPILED
        yield calls
        return
    mode = _Redirect(calls, _chosen(ops))
    restore_in_checkpoints(_present_block)
    with _redirecting(mode):
        yield calls
