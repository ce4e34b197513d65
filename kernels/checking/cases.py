"""Decide which inputs to try. Nothing here calls the function under test."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layouts import DENSE, ZERO, Operand, layouts_for
from .values import around, crossed, draw, every_finite, inexact, specials, widen

Shape = tuple[int, ...]

LENGTHS = (1, 2, 3, 31, 32, 33, 127, 129, 255, 256, 257, 1023, 1024, 1025, 2049, 4096, 4097, 8191)
LONGEST = 8193
FEW_LENGTHS = (1, 1025)
FEW_LAYOUTS = ("transposed", "sliced", "conj bit")
MATRIX = (37, 67)  # Both sizes are prime, and larger than one tile.
SHAPES = {"channels_last": (2, 35, 5, 13), "channels_last_3d": (2, 5, 3, 4, 7)}


@dataclass(frozen=True)
class Case:
    """One call to compare. `order` is the highest derivative worth its cost on this call."""

    topic: str
    detail: str
    operands: tuple[Operand, ...]
    order: int = 1
    gradient_layout: str = DENSE
    repeat: bool = False
    gradient: Tensor | None = None  # drawn once the shape of the output is known
    directions: tuple[Tensor, ...] = ()  # along which second derivatives are taken


def _dense(tensors: Sequence[Tensor]) -> tuple[Operand, ...]:
    return tuple(Operand(tensor) for tensor in tensors)


class Cases:
    """The cases for one reference: on `count` inputs of any shape, or on the examples' shapes."""

    def __init__(
        self,
        reference: Callable[..., Tensor],
        count: int,
        examples: Sequence[Tensor],
        kinks: Sequence[float],
        probe_dtype: torch.dtype,
    ) -> None:
        self.reference, self.count, self.examples, self.kinks = reference, count, examples, kinks
        self.rng = torch.Generator().manual_seed(0)
        self.probe_dtype = probe_dtype
        self.free = [i for i in range(count) if not examples or inexact(examples[i].dtype)]
        self.elementwise = self._is_elementwise()

    def _draw(self, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
        if not self.examples:
            return [draw(shape, dtype, self.rng) for _ in range(self.count)]
        return [
            draw(example.shape, dtype, self.rng) if i in self.free else example.cpu().contiguous()
            for i, example in enumerate(self.examples)
        ]

    def _probe(self, inputs: Sequence[Tensor]) -> Tensor | None:
        try:
            output = self.reference(*(widen(x).clone() for x in inputs))
        except (RuntimeError, ValueError, IndexError):
            return None
        if not isinstance(output, Tensor):
            raise TypeError(f"the reference must return a tensor, not {type(output).__name__}")
        return output

    def _is_elementwise(self) -> bool:
        """Whether the reference gives the same on a few scattered elements as on all of them."""
        inputs = self._draw((4, 6), self.probe_dtype)
        whole = self._probe(inputs)
        if whole is None or whole.numel() < 2 or any(x.shape != whole.shape for x in inputs):
            return False
        picks = torch.randperm(whole.numel(), generator=self.rng)[: min(whole.numel() // 2, 12)]
        part = self._probe([x.flatten()[picks] for x in inputs])
        if part is None or part.shape != picks.shape:
            return False
        return torch.allclose(part, whole.flatten()[picks], rtol=1e-9, atol=0, equal_nan=True)

    def _inputs(self, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
        """Random inputs of this shape, or of twice it if the reference halves a dimension."""
        inputs = self._draw(shape, dtype)
        if self.elementwise or self.examples or self._probe(inputs) is not None:
            return inputs
        return self._draw(tuple(n + n % 2 for n in shape), dtype)

    def given(self) -> Case:
        operands = tuple(
            Operand(x.detach().cpu().resolve_conj().resolve_neg().contiguous(), *_layout_of(x))
            for x in self.examples
        )
        return Case("inputs as given", "the examples", operands, order=2, repeat=True)

    def sweep(self, dtype: torch.dtype, full: bool) -> Iterator[Case]:
        """The cases for one dtype. Indexing rarely depends on the dtype, so only one is `full`."""
        packed = self.elementwise and not self.examples
        yield from self._packed_values(dtype) if packed else self._planted_values(dtype)
        if not self.examples:
            yield from self._lengths(dtype, full)
        yield from self._layouts(dtype, full)
        if packed and self.count > 1:
            yield from self._broadcasts(dtype, full)
        if full:
            operands = _dense(self._inputs((5, 7), dtype))
            yield Case("random values", "no gradient required", operands, order=0)
            yield Case("gradient layouts", f"{ZERO} gradient", operands, gradient_layout=ZERO)

    def _packed_values(self, dtype: torch.dtype) -> Iterator[Case]:
        """An elementwise op takes all the values of interest in one tensor."""
        yield Case("random values", "normal", _dense(self._draw((1024,), dtype)), order=2)
        values = torch.cat([around(self.kinks, dtype), specials(dtype, few=self.count > 2)])
        columns = crossed(values, self.count, self.rng)
        yield Case("special values", "kinks, zeros, extremes, NaN", _dense(columns), order=2)
        if self.count == 1 and dtype in (torch.float16, torch.bfloat16):
            yield Case("every finite value", "all at once", _dense([every_finite(dtype)]))

    def _planted_values(self, dtype: torch.dtype) -> Iterator[Case]:
        """In a reduction one NaN would hide every other value, so each kind gets its own call."""
        shape = (6, 67)
        yield Case("random values", "normal", _dense(self._inputs(shape, dtype)), 2, repeat=True)
        if not self.free:
            return
        inputs = self._inputs(shape, dtype)
        values = around([*self.kinks, 0.0], dtype)
        for i, column in zip(self.free, crossed(values, len(self.free), self.rng), strict=True):
            count = min(len(column), inputs[i].numel())
            inputs[i].view(-1)[:count] = column[:count]
        yield Case("special values", "kinks and zeros", _dense(inputs), order=2)
        if not inexact(dtype):
            return
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            "large values": lambda x: 100 * x,
            "small values": lambda x: x / 1024,
            "a large mean": lambda x: x + 1000,
            "all zeros": torch.zeros_like,
        }
        for detail, change in changes.items():
            inputs = self._inputs(shape, dtype)
            inputs[self.free[0]] = change(inputs[self.free[0]])
            yield Case("special values", detail, _dense(inputs))
        for i in self.free if dtype.itemsize == 4 else self.free[:1]:
            for value in (-math.inf, math.inf, math.nan):
                inputs = self._inputs(shape, dtype)
                inputs[i].view(-1)[:1] = value
                order = 0 if math.isnan(value) else 1
                yield Case("special values", f"one {value} in input {i}", _dense(inputs), order)

    def _lengths(self, dtype: torch.dtype, full: bool) -> Iterator[Case]:
        rows = () if self.elementwise else (3,)
        shapes = [(*rows, n) for n in (LENGTHS if full else FEW_LENGTHS)]
        if full:
            shapes += [(), (0,), (3, 0), (0, 4)]
        if full and not self.elementwise:
            shapes += [(1025,), (259, 5)]
        for shape in [*shapes, (*rows, LONGEST)]:
            inputs = self._inputs(shape, dtype)
            detail = f"shape {tuple(inputs[0].shape)}"
            yield Case("lengths", detail, _dense(inputs), repeat=LONGEST in shape)

    def _layouts(self, dtype: torch.dtype, full: bool) -> Iterator[Case]:
        def laid_out(layout: str, which: Sequence[int]) -> tuple[Operand, ...]:
            inputs = self._inputs(SHAPES.get(layout, MATRIX), dtype)
            return tuple(
                Operand(x, layout if i in which and layout in layouts_for(x) else DENSE)
                for i, x in enumerate(inputs)
            )

        names = [*layouts_for(torch.empty(0, 0, dtype=dtype)), *SHAPES]
        for layout in names if full else [name for name in names if name in FEW_LAYOUTS]:
            for i in range(self.count if full else 1):
                operands = laid_out(layout, [i])
                if operands[i].layout == layout:
                    yield Case("input layouts", f"input {i} {layout}", operands)
            yield Case("gradient layouts", f"gradient {layout}", laid_out(layout, []), 1, layout)
            if full and layout in ("transposed", "channels_last"):
                operands = laid_out(layout, range(self.count))
                if any(operand.layout == layout for operand in operands):
                    yield Case("input layouts", f"everything {layout}", operands, 2, layout)

    def _broadcasts(self, dtype: torch.dtype, full: bool) -> Iterator[Case]:
        rows, columns = MATRIX
        for shape in [(columns,), (rows, 1), ()] if full else [(columns,)]:
            for i in range(self.count) if full else [self.count - 1]:
                inputs = self._draw(MATRIX, dtype)
                inputs[i] = draw(shape, dtype, self.rng)
                detail = f"input {i} of shape {shape} against {MATRIX}"
                yield Case("broadcasting", detail, _dense(inputs), order=2 if shape else 1)


def _layout_of(example: Tensor) -> tuple[str, Shape | None]:
    if example.is_neg() or example.is_conj():
        return "neg bit" if example.is_neg() else "conj bit", example.stride()
    return (DENSE, None) if example.is_contiguous() else ("as given", example.stride())
