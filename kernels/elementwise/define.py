"""`kernels.define`: an elementwise op from its scalar functions."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from keyword import iskeyword
from types import ModuleType
from typing import Any, Literal

import torch

from ..backends import metal as metal_backend
from ..backends import triton as triton_backend
from ..runtime.arguments import FLOATS, INTEGERS, common_dtype, dtype_of, number, unsupported
from ..runtime.destinations import invoke
from ..runtime.public import public
from ..runtime.registration import qualified
from .functions import Function, Prepare
from .handles import by_name
from .ops import INPUTS, Formula, differentiable_op

_TAKEN = (*INPUTS, "inplace", "out")  # The parameters that an op may have anyway.


def define(
    name: str,
    *,
    triton: Sequence[Any] | ModuleType | None = None,
    metal: str | None = None,
    inputs: int = 1,
    scalars: Mapping[str, float] | None = None,
    derivative: Callable[..., Any] | None = None,
    piecewise_linear: bool = False,
    saves: Literal["input", "output"] = "input",
    backward: str | None = None,
    dtypes: Collection[torch.dtype] | None = None,
) -> Callable[..., torch.Tensor]:
    """Make an elementwise op out of a forward and a backward function for each backend.

    The functions see values, never memory. Forward is `name(*inputs, *scalars)`. Backward is
    `name_backward(grad, *inputs, *scalars)`, and returns one gradient for each input: a tuple in
    Triton, a `float2` or `float3` in Metal. Half-precision values arrive as float32.

    The result is called as `op(*tensors, *scalars, inplace=False, out=None)`, with scalars by
    position or by name. It takes any layout, broadcasts and promotes, and works with autograd,
    `torch.func` and `torch.compile`. Like a function, it is pickled by name, so for that it has to
    be a module-level variable.

    Args:
        name: The op's name, and that of its forward function in Metal.
        triton: The forward and backward `@triton.jit` functions, or a module that has them.
        metal: Source text that defines both functions. `metal_stdlib` is already included.
        inputs: How many tensors the op takes, from one to three.
        scalars: Up to four scalar parameters, in order, with their defaults.
        derivative: The slope as `derivative(*inputs, *scalars)` in PyTorch ops, or a tuple of
            slopes. It serves second and higher derivatives only, which raise without it.
        piecewise_linear: Say that the second derivative is zero, in place of `derivative`.
        saves: With "output", backward and `derivative` get the result in place of the one input,
            and an in-place call has nothing to copy.
        backward: The backward function's name, if it is not `name_backward`.
        dtypes: The real dtypes that the op takes. By default, the four floating ones.
    """
    op = _define(
        name,
        None,
        triton,
        metal,
        inputs,
        scalars,
        derivative,
        piecewise_linear,
        saves,
        backward,
        dtypes,
    )
    return public(op, present=by_name)


def define_in(
    package: str | None, name: str, operator: str = "", **options: Any
) -> Callable[..., torch.Tensor]:
    """Call `define` on a family's kernel.py and kernel.metal. `operator` is `name` by default."""
    sources = triton_backend.load(package, "kernel"), metal_backend.read(package, "kernel.metal")
    return public(_define(name, operator or name, *sources, **options))


def _define(
    name: str,
    operator: str | None,
    triton: Any,
    metal: str | None,
    inputs: int = 1,
    scalars: Mapping[str, float] | None = None,
    derivative: Callable[..., Any] | None = None,
    piecewise_linear: bool = False,
    saves: str = "input",
    backward: str | None = None,
    dtypes: Collection[torch.dtype] | None = None,
    prepare: Prepare | None = None,
) -> Callable[..., torch.Tensor]:
    defaults = {key: number(name, key, value) for key, value in (scalars or {}).items()}
    accepted = FLOATS if dtypes is None else frozenset(dtypes)
    backward = backward or f"{name}_backward"
    if isinstance(triton, ModuleType):
        triton = getattr(triton, name, None), getattr(triton, backward, None)
    for holds, rule in [
        (all(_is_name(n) for n in (name, backward, *defaults)), "names must be ASCII identifiers"),
        (triton is not None or metal is not None, "give Triton functions, Metal source, or both"),
        (inputs in (1, 2, 3), "an op takes one to three inputs"),
        (len(defaults) <= 4, "an op takes at most four scalars"),
        (not defaults.keys() & _TAKEN, f"no scalar may be called {', '.join(_TAKEN)}"),
        (saves in ("input", "output"), 'saves must be "input" or "output"'),
        (saves == "input" or inputs == 1, 'saves="output" needs an op of one input'),
        (not (derivative and piecewise_linear), "give derivative or piecewise_linear, not both"),
        (accepted <= FLOATS | INTEGERS, "dtypes must be real"),
    ]:
        if not holds:
            raise ValueError(f"cannot define {name!r}: {rule}")
    if metal is not None and not isinstance(metal, str):
        raise TypeError(f"cannot define {name!r}: metal must be source text")
    if triton is not None:
        _check_triton(name, triton, inputs + len(defaults))

    jit_forward, jit_backward = triton or (None, None)
    if operator is None:  # Named after its kernels, whatever else has been defined under `name`.
        texts = [function.src for function in triton or () if hasattr(function, "src")]
        operator = qualified(name, texts, metal, backward, inputs, len(defaults), saves)
    forward = differentiable_op(
        Function(name, jit_forward, metal, len(defaults), prepare),
        Function(backward, jit_backward, metal, len(defaults), prepare),
        operator,
        inputs,
        None if piecewise_linear else _formula(name, derivative, inputs),
        saves == "output",
    )
    signature, saves_input = _signature(inputs, defaults), saves == "input"

    def op(*args: Any, inplace: bool = False, out: Any = None, **named: Any) -> torch.Tensor:
        if named or len(args) != inputs + len(defaults):
            bound = signature.bind(*args, **named)
            bound.apply_defaults()
            args = bound.args
        if inplace and out is not None:
            raise ValueError(f"{name}: give inplace=True or out=, not both")
        tensors = args[:inputs]
        dtype = dtype_of(name, args[0]) if inputs == 1 else common_dtype(name, *tensors)
        if dtype not in accepted:
            raise unsupported(name, dtype, accepted)
        values = [number(name, *pair) for pair in zip(defaults, args[inputs:], strict=True)]
        if dtype in INTEGERS and any(isinstance(v, float | torch.SymFloat) for v in values):
            raise TypeError(f"{name}: the scalars must be integers for a tensor of {dtype}")
        return invoke(
            forward, *tensors, *values, dtype, inplace=inplace, out=out, saves_input=saves_input
        )

    op.__name__ = op.__qualname__ = name
    op.__signature__ = signature  # type: ignore[attr-defined]
    return op


def _formula(name: str, derivative: Callable[..., Any] | None, inputs: int) -> Formula:
    def formula(grad: torch.Tensor, *point: Any) -> list[torch.Tensor]:
        if derivative is None:
            raise NotImplementedError(
                f"{name}_backward cannot be differentiated: for second derivatives, give "
                "kernels.define a `derivative`, or say that the op is `piecewise_linear`"
            )
        slopes = derivative(*point)
        return [grad * slope for slope in (slopes if inputs > 1 else [slopes])]

    return formula


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and name.isascii() and not iskeyword(name)


def _check_triton(name: str, functions: Any, parameters: int) -> None:
    pair = isinstance(functions, Sequence) and len(functions) == 2
    if not pair or not all(hasattr(function, "arg_names") for function in functions):
        raise TypeError(
            f"cannot define {name!r}: triton must be two @triton.jit functions, or a module that "
            "has them under the op's name and its backward's"
        )
    for function, expected in zip(functions, (parameters, parameters + 1), strict=True):
        if len(function.arg_names) != expected:
            raise TypeError(
                f"cannot define {name!r}: {function.__name__} has {len(function.arg_names)} "
                f"parameters and needs {expected}. Forward takes the inputs and then the scalars; "
                "backward takes the gradient before them."
            )


def _signature(inputs: int, defaults: Mapping[str, float]) -> inspect.Signature:
    Parameter = inspect.Parameter
    either, keyword = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [Parameter(name, either) for name in INPUTS[:inputs]]
        + [Parameter(name, either, default=value) for name, value in defaults.items()]
        + [Parameter("inplace", keyword, default=False), Parameter("out", keyword, default=None)]
    )
