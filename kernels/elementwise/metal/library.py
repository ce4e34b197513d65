"""Join an op's source with a traversal, into the text of one Metal library.

`#include` cannot find our files, so they are joined here. Each function gets its own library,
compiled on first use, so that a line which one compiler rejects breaks one op alone.
"""

from typing import Literal

import torch

from ...backends.metal import TYPES, read
from ..functions import Function
from ..layout import Layout


def value_type(dtype: torch.dtype) -> str:
    """Return the Metal type that arithmetic on `dtype` is done in."""
    return "float2" if dtype.is_complex else "float" if dtype.is_floating_point else "long"


def source(function: Function, layout: Layout, reduction: Literal["total", "summed"] | None) -> str:
    """Return a library with the dense and strided kernels for `function`, or with a reduction."""
    inputs, outputs, value = len(layout.inputs), len(layout.outputs), value_type(layout.dtype)
    arguments = [f"x[{k}]" for k in range(inputs)] + [f"s[{k}]" for k in range(function.scalars)]
    result = "Value" if outputs == 1 else f"float{outputs}"
    dense = [f"DENSE({name})" for dtype, name in TYPES.items() if value_type(dtype) == value]
    return "\n".join(
        [
            read(__package__, "prelude.metal"),
            f'#line 1 "{function.name}"\n{function.metal}\n#line 1 "definitions"',
            f"#define INPUTS {inputs}\n#define OUTPUTS {outputs}",
            f"typedef {value} Value;",
            f"typedef {'long' if value == 'long' else 'float'} Scalar;",
            f"#define CALL(x, s) {result}(::{function.name}({', '.join(arguments)}))",
            *([_must_return(function, inputs, result)] if outputs > 1 else []),
            read(__package__, "access.metal"),
            read(__package__, "traversals.metal"),
            *([read(__package__, f"{reduction}.metal")] if reduction else dense),
        ]
    )


def _must_return(function: Function, inputs: int, vector: str) -> str:
    """Refuse a backward function that returns one float, which a vector would quietly repeat."""
    call = f"::{function.name}({', '.join(['Value()'] * inputs + ['Scalar()'] * function.scalars)})"
    advice = f"{function.name} must return a {vector}, with one gradient for each input"
    return f'static_assert(is_same_v<decltype({call}), {vector}>, "{advice}");'
