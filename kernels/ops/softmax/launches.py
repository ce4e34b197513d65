"""The launches of softmax: see the tensors as rows, choose the regime, and start its kernels."""

from typing import Any

import torch
from torch import Tensor

from ...backends import metal, triton
from ...runtime.arguments import widened
from ..rows import Rows, as_rows
from ..tiling import for_metal, for_triton

kernel = triton.load(__package__, "kernel")
SOURCE = metal.read(__package__, "kernel.metal")


def _rows(dim: int, *tensors: Tensor) -> Rows:
    dim += tensors[0].dim()
    return as_rows(range(dim, dim + 1), tensors)


def triton_forward(y: Tensor, x: Tensor, dim: int, log: bool, dtype: torch.dtype) -> None:
    rows = _rows(dim, x, y)
    tiling = for_triton(rows, dtype, x.itemsize, triton.gpu())
    grid, shape, strides = (tiling.tiles, tiling.splits), rows.shape, rows.strides
    if tiling.fits:
        kernel.softmax_fits[grid](x, y, shape, *strides, log, **tiling.options)
        return
    partials, options = None, tiling.options | {"PEEL": rows.peelable}
    if tiling.splits > 1:
        partials = x.new_empty(rows.count, tiling.splits, 2, dtype=widened(dtype))
        kernel.softmax_partials[grid](x, partials, shape, strides[0], tiling.chunk, **options)
    kernel.softmax_loop[grid](
        x, y, partials, shape, *strides, tiling.chunk, log, tiling.split_lanes, **options
    )


def triton_backward(dx: Tensor, y: Tensor, dy: Tensor, dim: int, log: bool, *_: Any) -> None:
    rows = _rows(dim, y, dy, dx)
    tiling = for_triton(rows, y.dtype, y.itemsize + dy.itemsize, triton.gpu())
    grid, shape, strides = (tiling.tiles, tiling.splits), rows.shape, rows.strides
    if tiling.fits:
        kernel.softmax_backward_fits[grid](y, dy, dx, shape, *strides, log, **tiling.options)
        return
    partials, options = None, tiling.options | {"PEEL": rows.peelable}
    if tiling.splits > 1:
        partials = y.new_empty(rows.count, tiling.splits, dtype=widened(y.dtype))
        kernel.softmax_backward_partials[grid](
            y, dy, partials, shape, *strides[:2], tiling.chunk, log, **options
        )
    kernel.softmax_backward_loop[grid](
        y,
        dy,
        dx,
        partials,
        shape,
        *strides,
        tiling.chunk,
        log,
        tiling.split_lanes,
        **options,
    )


def metal_forward(y: Tensor, x: Tensor, dim: int, log: bool, dtype: torch.dtype) -> None:
    rows = _rows(dim, x, y)
    layouts, threads = rows.layouts, for_metal(rows.count, rows.length)
    library = metal.library(SOURCE, In=x.dtype, Out=y.dtype, Grad=y.dtype)
    grid = threads.grid(rows.count * threads.splits)
    if threads.fits:
        library.softmax_fits(x, y, *layouts, rows.count, rows.length, threads.width, log, **grid)
        return
    partials = x.new_empty(rows.count, threads.splits, 2, dtype=torch.float32)
    sizes = rows.length, threads.splits, threads.chunk
    if threads.splits > 1:
        library.softmax_partials(x, partials, layouts[0], *sizes, **grid)
    library.softmax_loop(x, y, partials, *layouts, *sizes, log, **grid)


def metal_backward(dx: Tensor, y: Tensor, dy: Tensor, dim: int, log: bool, *_: Any) -> None:
    rows = _rows(dim, y, dy, dx)
    layouts, threads = rows.layouts, for_metal(rows.count, rows.length)
    library = metal.library(SOURCE, In=dx.dtype, Out=y.dtype, Grad=dy.dtype)
    grid = threads.grid(rows.count * threads.splits)
    if threads.fits:
        sizes = rows.count, rows.length, threads.width
        library.softmax_backward_fits(y, dy, dx, *layouts, *sizes, log, **grid)
        return
    partials = y.new_empty(rows.count, threads.splits, dtype=torch.float32)
    sizes = rows.length, threads.splits, threads.chunk
    if threads.splits > 1:
        library.softmax_backward_partials(y, dy, partials, *layouts[:2], *sizes, log, **grid)
    library.softmax_backward_loop(y, dy, dx, partials, *layouts, *sizes, log, **grid)
