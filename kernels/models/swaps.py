"""What a swap is, and how one is put into a module and taken out again."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime import choice
from ..runtime.private import has_hooks

Forward = Callable[..., Any]

# A module has this attribute while its swap is on. It holds the modules that the swap trusts, so
# that a deep copy trusts its own. Our `forward` has the attribute too.
_MARK = "_op_by_op_swap"


class Swap(NamedTuple):
    """Another forward for a module. It may return None to leave a call to the module's own."""

    op: str
    forward: Forward
    difference: Callable[[], str | None]  # Runs the old and the new, and says how they differ.
    absorbs: str | None = None  # The child whose work `forward` does without calling it.
    trusts: tuple[nn.Module, ...] = ()  # Other modules, whose results `forward` takes for granted.


def takes(*tensors: Tensor | None) -> bool:
    """Say whether our kernels can have these tensors. A subclass brings kernels of its own."""
    here = _device_type(choice.chosen.name)
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        if tensor.is_nested or tensor.is_meta or tensor.is_complex():
            return False
        if tensor.device.type != here:
            warnings.warn(
                f"kernels.fuse: the kernels run on {here}, so modules on {tensor.device.type} "
                "run their own code",
                stacklevel=1,
            )
            return False
    return True


@torch.compiler.assume_constant_result  # Dynamo then calls it, and does not trace the cache.
def _device_type(backend: str | None) -> str:
    return _cached_device_type(backend)


@cache
def _cached_device_type(backend: str | None) -> str:
    with choice.choosing(backend):
        return choice.device().type


def is_ours(module: nn.Module) -> bool:
    """Say whether a call of the module goes straight to a forward that `install` made."""
    function = getattr(module.forward, "__func__", None)
    # A wrapper that was made with `functools.wraps` has a copy of the mark, and other code.
    return function is not None and getattr(function, _MARK, None) is function.__code__


def is_wrapped(module: nn.Module) -> bool:
    """Say whether someone else has given this one module another forward."""
    if "forward" not in module.__dict__:
        return False
    # A module that was pickled while it was swapped comes back with its class's forward here.
    function = getattr(module.forward, "__func__", None)
    return function is not type(module).forward and not is_ours(module)


def is_bare(module: nn.Module) -> bool:
    """Say whether a call of the module does only what its class's forward does."""
    return not has_hooks(module) and not is_wrapped(module)


def is_on(module: nn.Module) -> bool:
    return hasattr(module, _MARK) and is_ours(module)


def install(module: nn.Module, swap: Swap) -> None:
    """Give the module a forward of its own. Its class, parameters and children stay as they are."""
    cls, stock, new, absorbs = type(module), type(module).forward, swap.forward, swap.absorbs
    absorbed_class = type(getattr(module, absorbs)) if absorbs else None
    names = list(inspect.signature(module.forward).parameters)

    def still_holds(self: nn.Module) -> bool:
        if not hasattr(self, _MARK) or cls.forward is not stock:
            return False
        if type(self) is not cls and not _inherits_forward(type(self), cls):
            return False
        if absorbs:
            # FSDP2 and parametrizations change a module's class, and LoRA replaces the module.
            child = getattr(self, absorbs)
            if type(child) is not absorbed_class or not is_bare(child):
                return False
        return all(is_bare(other) for other in getattr(self, _MARK))

    @wraps(stock)  # Trainer and `generate` read the signature.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if still_holds(self):
            given, named = _by_position(names, args, kwargs)
            if (result := new(self, *given, **named)) is not None:
                return result
        return type(self).forward(self, *args, **kwargs)

    function: Any = forward
    function.__code__ = _code_for(type(module).__name__, function.__code__)
    setattr(function, _MARK, function.__code__)
    # A deep copy binds the method to the new module. A pickle keeps only its name, `forward`.
    module.forward = MethodType(forward, module)
    setattr(module, _MARK, swap.trusts)


def remove(module: nn.Module) -> None:
    """Turn the swap off. If our forward has been wrapped since, it stays and passes calls on."""
    vars(module).pop(_MARK, None)
    if is_ours(module):
        del module.forward


@torch.compiler.assume_constant_result
def _inherits_forward(subclass: Any, cls: Any) -> bool:
    """transformers wraps a layer's forward again for each subclass, such as the one FSDP2 makes."""
    return inspect.unwrap(subclass.forward) is inspect.unwrap(cls.forward)


def _by_position(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One class calls its input `x` and another `hidden_states`, so a swap gets it by position."""
    if args or not names or names[0] not in kwargs:
        return args, kwargs
    return (kwargs[names[0]],), {name: value for name, value in kwargs.items() if name != names[0]}


@cache
def _code_for(class_name: str, code: CodeType) -> CodeType:
    """Dynamo counts recompilations per code object, so each class needs one of its own."""
    return code.replace(co_name=f"fused_{class_name}")
