"""A function's signature, read as an operator's schema."""

import inspect
import json
import math
import numbers
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import torch
from torch import Tensor, strided

from .arguments import dtype_of, number
from .strides import Tensors

Scalar = int | float  # A number that stays an int if it is given as one.

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "Scalar",  # The schema's own `float` cannot be symbolic.
    Scalar: "Scalar",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}
_CHOICES = (
    "Tensor, int, float, `int | float`, bool, str or torch.dtype, a list of tensors, ints, floats "
    "or bools, or any of these but a list of tensors `| None`"
)


class Parameter(NamedTuple):
    """One parameter. `kind` is the type of its value, or of each item if it is a list."""

    name: str
    kind: Any
    is_list: bool
    optional: bool
    default: Any


class Schema:
    """An op's parameters and results, and where the tensors are among them."""

    def __init__(self, name: str, function: Callable[..., Any], mutates: Collection[str]) -> None:
        self.name, self.signature = name, inspect.signature(function, eval_str=True)
        self.parameters = [self._parameter(p) for p in self.signature.parameters.values()]
        self.names = [p.name for p in self.parameters]
        self.positions = [k for k, p in enumerate(self.parameters) if p.kind is Tensor]
        self.tensor_names = [self.names[k] for k in self.positions]
        self.scalars = [(k, p) for k, p in enumerate(self.parameters) if p.kind is not Tensor]
        self._usual_types = [
            (k, float if p.kind == Scalar else p.kind, p.is_list)
            for k, p in enumerate(self.parameters)
        ]
        self.has_lists = any(self.parameters[k].is_list for k in self.positions)
        self.keyword_only = [
            p.name for p in self.signature.parameters.values() if p.kind is p.KEYWORD_ONLY
        ]
        if all(self.parameters[k].optional for k in self.positions):
            raise TypeError(
                f"cannot define {name!r}: annotate at least one parameter as a Tensor that cannot "
                "be None, since its device decides where the op runs"
            )
        self.mutated = self.tensor_positions("mutates", mutates)
        self.returns, self.results = self._returns(self.signature.return_annotation)
        if self.returns is None and not self.mutated:
            raise TypeError(
                f"cannot define {name!r}: it returns nothing, so name the arguments that it "
                'writes to, as in @kernels.op(mutates=["x"])'
            )
        if self.returns is list and self.mutated:
            raise TypeError(
                f"cannot define {name!r}: torch.compile cannot trace an op that both mutates and "
                "returns a list. Return a tuple, or take the list as an argument and mutate it."
            )

    def _parameter(self, parameter: inspect.Parameter) -> Parameter:
        problem = f"cannot define {self.name!r}: the parameter `{parameter}`"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{problem} has no fixed place. Take a list, or name each parameter.")
        kind, optional = _without_none(parameter.annotation)
        is_list = get_origin(kind) in (list, Sequence)
        allowed = tuple(_TYPES)
        if is_list:
            kind = next(iter(get_args(kind)), None)
            allowed = (int, float, bool) if optional else (Tensor, int, float, bool)
        if kind not in allowed:
            raise TypeError(f"{problem} must be annotated as {_CHOICES}")
        result = Parameter(parameter.name, kind, is_list, optional, parameter.default)
        if parameter.default is parameter.empty:
            return result
        try:
            return result._replace(default=self._typed(result, parameter.default))
        except TypeError:
            advice = ". Add `| None` to its annotation." if parameter.default is None else ""
            raise TypeError(f"{problem} has a default of another type{advice}") from None

    def _returns(self, annotation: Any) -> tuple[Any, int]:
        """Return None, Tensor, tuple or list, and how many results that is. A list is one."""
        origin, items = get_origin(annotation), get_args(annotation)
        if annotation is None or annotation is Tensor:
            return annotation, int(annotation is Tensor)
        if origin is list and items == (Tensor,):
            return list, 1
        if origin is tuple and len(items) > 1 and {_without_none(t)[0] for t in items} == {Tensor}:
            return tuple, len(items)
        raise TypeError(
            f"cannot define {self.name!r}: annotate its result as Tensor, tuple[Tensor, Tensor] "
            "(of two or more, of which any may be `| None`), list[Tensor] or None"
        )

    def tensor_positions(self, option: str, names: Collection[str]) -> list[int]:
        """Return the positions of the tensor parameters that an option of `op` names."""
        names = [names] if isinstance(names, str) else names
        if unknown := [name for name in names if name not in self.tensor_names]:
            raise ValueError(
                f"cannot define {self.name!r}: {option} names {unknown[0]!r}, but the tensor "
                f"parameters are {', '.join(self.tensor_names)}"
            )
        return [k for k in self.positions if self.names[k] in names]

    def __str__(self) -> str:
        """Spell the schema as `torch.library` reads it."""
        parts, defaults = [], True
        for k, p in reversed(list(enumerate(self.parameters))):
            written = f"(a{k}!)" if k in self.mutated else ""
            default = _default(p.default)
            defaults = defaults and bool(default)  # Only the last parameters may have one.
            item = "float" if p.is_list and p.kind is float else _TYPES[p.kind]
            kind = f"{item}{written}{'[]' * p.is_list}{'?' * p.optional}"
            parts.append(f"{kind} {p.name}{default * defaults}")
        results = (
            "Tensor[]" if self.returns is list else f"({', '.join(['Tensor'] * self.results)})"
        )
        return f"({', '.join(reversed(parts))}) -> {results}"

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return every argument in order, with the type that its annotation promises."""
        if kwargs or len(args) != len(self.names) or self.keyword_only:
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}") from None
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        values = list(args)
        for k, usual, is_list in self._usual_types:
            value = values[k]
            # Most arguments have their usual type already, and every call pays for these tests.
            if is_list:
                right = (
                    type(value) is list and usual is not Tensor and {*map(type, value)} == {usual}
                )
            elif usual is Tensor:
                right = (
                    isinstance(value, Tensor) and value.layout is strided and not value.is_nested
                )
            else:
                right = type(value) is usual
            if not right:
                values[k] = self._typed(self.parameters[k], value)
        return values

    def _typed(self, parameter: Parameter, value: Any) -> Any:
        if not parameter.is_list or (value is None and parameter.optional):
            return self._convert(parameter, value)
        if isinstance(value, list | tuple) and all(item is not None for item in value):
            return [self._convert(parameter, item) for item in value]
        given = "one that holds None" if isinstance(value, list | tuple) else type(value).__name__
        raise TypeError(f"{self.name}: {parameter.name} must be a list, not {given}")

    def _convert(self, parameter: Parameter, value: Any) -> Any:
        kind = parameter.kind
        if value is None and parameter.optional:
            return None
        if kind is Tensor:
            if not isinstance(value, Tensor):
                given = f"{type(value).__name__} for {parameter.name}"
                raise TypeError(f"{self.name}: expected a Tensor, but got {given}")
            dtype_of(self.name, value)
            return value
        if kind is float:
            return torch.sym_float(number(self.name, parameter.name, value))
        if kind == Scalar:
            return number(self.name, parameter.name, value)
        if kind is int and isinstance(value, numbers.Integral):
            return operator.index(value)
        if kind is bool and isinstance(value, torch.SymBool):
            return bool(value)
        if isinstance(value, torch.SymInt if kind is int else kind):
            return value
        raise TypeError(
            f"{self.name}: {parameter.name} must be {kind.__name__}, not {type(value).__name__}"
        )

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call the function whose signature this is, on arguments that are all in order."""
        if not self.keyword_only:
            return function(*args)
        count = len(args) - len(self.keyword_only)
        return function(*args[:count], **dict(zip(self.keyword_only, args[count:], strict=True)))

    def tensors(self, args: Sequence[Any], positions: Sequence[int] | None = None) -> list[Any]:
        """List the tensors among `args`, with None for each one that is absent."""
        values = [args[k] for k in (self.positions if positions is None else positions)]
        return flattened(values) if self.has_lists else values

    def owners(self, args: Sequence[Any]) -> list[int]:
        """List the position of the parameter that each of those tensors belongs to."""
        if not self.has_lists:
            return self.positions
        return [k for k in self.positions for _ in self.tensors(args, [k])]

    def with_tensors(self, args: Sequence[Any], tensors: Tensors | Iterator[Any]) -> list[Any]:
        """Return `args` with other tensors, given in the order in which `tensors` lists them."""
        result, remaining = list(args), iter(tensors)
        for k in self.positions:
            is_list = self.has_lists and self.parameters[k].is_list
            result[k] = [next(remaining) for _ in args[k]] if is_list else next(remaining)
        return result

    def outputs(self, result: Any) -> Tensors:
        """List the tensors in what the op returned."""
        return (result,) if self.returns is Tensor else result or ()

    def result(self, outputs: Tensors) -> Any:
        """Put a list of tensors into the form that the op returns."""
        return outputs[0] if self.returns is Tensor else self.returns and self.returns(outputs)


def flattened(values: Sequence[Any]) -> list[Any]:
    """Replace each list among `values` by its items."""
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """Split `T | None` into T and True."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation, False
    members = set(get_args(annotation))
    others = members - {NoneType}
    kind = Scalar if others - {bool} == {int, float} else others.pop() if len(others) == 1 else None
    return kind, NoneType in members


def _default(value: Any) -> str:
    """Spell a default, or nothing if the schema's language has no way to."""
    if (
        value is None
        or type(value) in (bool, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return f"={value}"
    return f"={json.dumps(value)}" if type(value) is str and value.isidentifier() else ""
