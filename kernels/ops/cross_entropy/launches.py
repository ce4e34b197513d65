"""The launches of cross_entropy. Classes run along dimension 1."""

import math
from dataclasses import replace
from operator import itemgetter
from typing import Any

from torch import Tensor

from ...backends import metal, triton
from ...runtime.strides import Tensors
from .. import tiling
from ..rows import Rows, as_rows, or_else
from ..tiling import GROUP, cdiv, for_metal, for_triton, power_of_2

kernel = triton.load(__package__, "kernel")
SOURCE = metal.read(__package__, "kernel.metal")


def _rows(inputs: Tensors, per_row: Tensors, full: Tensors = ()) -> tuple[Rows, list[int]]:
    """Return the rows, and the places in them of the inputs, then `per_row`, and then `full`."""
    x, target, weight = inputs
    probabilities = target.is_floating_point()
    as_full, as_per_row = (target, None) if probabilities else (None, target)
    rows = as_rows(range(1, 2), (x, as_full, *full), (as_per_row, *per_row), [weight])
    after_full = 2 + len(full)
    places = [0, 1 if probabilities else after_full, -1]
    return rows, [
        *places,
        *range(after_full + 1, after_full + 1 + len(per_row)),
        *range(2, after_full),
    ]


def _no_rows(x: Tensor, loss: Tensor, divisor: Tensor | None) -> bool:
    """The sum of no losses is 0, and their mean is 0 / 0."""
    if x.numel():
        return False
    loss.fill_(0.0 if divisor is None else math.nan)
    if divisor is not None:
        divisor.zero_()
    return True


def triton_forward(
    out: Tensors,
    x: Tensor,
    target: Tensor,
    weight: Any,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    *_: Any,
) -> None:
    loss, stats, divisor = out
    if _no_rows(x, loss, divisor):
        return
    inputs, probabilities, gpu = (x, target, weight), target.is_floating_point(), triton.gpu()
    rows, places = _rows(inputs, (loss, stats))
    *strides, loss_strides, stats_strides = [rows.strides[k] for k in places]
    spread = probabilities or smoothing > 0
    loaded = (
        x.itemsize
        + probabilities * target.itemsize
        + (spread and weight is not None and weight.itemsize)
    )
    plan = for_triton(rows, stats.dtype, loaded, gpu, 4096, writes_rows=False)
    if rows.length * x.itemsize <= 64:
        # The work for each row outweighs its logits, and threads that shared a row would all
        # repeat it. In a block as narrow as one load, each thread loops along rows of its own.
        height, block = (512, 1) if rows.interleaved else (256, rows.alignment)
        area = tiling.tile_area(rows, height * block, gpu)
        tiles, narrow = tiling.tile(rows, area // block, block, per_warp=area // 4)
        plan = replace(plan, tiles=tiles, options=plan.options | narrow)
    options = {
        "SPREAD": spread,
        "PEEL": rows.peelable and not plan.fits,
        "STAGES": 1,
    } | plan.options

    partials, reduces = None, reduction != "none"
    if plan.splits > 1:
        partials = stats.new_empty(rows.count, plan.splits, 4)
        kernel.cross_entropy_partials[plan.tiles, plan.splits](
            inputs, partials, rows.shape, tuple(strides), smoothing, plan.chunk, **options
        )
    losses = stats.new_empty(plan.tiles, 2) if reduces else loss
    kernel.cross_entropy_rows[(plan.tiles,)](
        inputs, losses, stats, partials, rows.shape, tuple(strides), loss_strides, stats_strides,
        smoothing, ignore_index, plan.chunk, plan.splits, reduces, plan.split_lanes, **options,
    )  # fmt: skip
    if reduces:
        kernel.cross_entropy_reduce[(1,)](losses, loss, divisor, plan.tiles, 4096, num_warps=8)


def triton_backward(
    out: Tensors, x: Tensor, target: Tensor, weight: Any, grad: Tensor, stats: Tensor, divisor: Any,
    smoothing: float, ignore_index: int, *_: Any,
) -> None:  # fmt: skip
    dx, dtarget, dweight = out
    if not x.numel():
        dweight.zero_()  # It is the only gradient that can have elements.
        return
    inputs, saved, gpu = (x, target, weight), (grad, stats, divisor), triton.gpu()
    rows, places = _rows(inputs, (grad, stats), (dx, dtarget))
    every = tuple(rows.strides[k] for k in places)
    strides, saved_strides, output_strides = every[:3], every[3:5], every[5:]

    height = tiling.least_height(rows)
    block = min(power_of_2(rows.length), 4096 // height)
    height = max(height, tiling.tile_area(rows, 4096, gpu) // block)
    tiles, options = tiling.tile(rows, height, block, 1024)
    options["FLOAT"], blocks = triton.float_type(stats.dtype), cdiv(rows.length, block)
    if dx is not None or dtarget is not None:
        peel = rows.peelable and blocks > 1 and options["ROWS"] == 1
        kernel.cross_entropy_backward[(tiles * blocks,)](
            inputs, saved, (dx, dtarget), rows.shape, strides, saved_strides, output_strides,
            smoothing, ignore_index, blocks, peel, **options,
        )  # fmt: skip
    if dweight is not None:
        programs = min(tiles, cdiv(4 * gpu.processors, blocks))
        partials = stats.new_empty(programs, rows.length)
        kernel.class_weight_partials[blocks, programs](
            inputs, saved, partials, rows.shape, strides, saved_strides, smoothing, tiles, **options
        )
        tiling.sum_partials(partials, dweight)


def _metal_inputs(
    inputs: Tensors, rows: Rows, layouts: Any, loss: Tensor, smoothing: float, ignore_index: int
) -> tuple[Any, tuple[Any, ...]]:
    """Return the library for these dtypes, and the arguments that its kernels call INPUTS."""
    x, target, weight = inputs
    problem = [rows.count, rows.length, ignore_index, int(weight is not None)]
    weight = or_else(weight, x)
    library = metal.library(
        SOURCE, Logit=x.dtype, Target=target.dtype, Weight=weight.dtype, Loss=loss.dtype
    )
    return library, (x, target, weight, *layouts[:3], problem, smoothing)


def metal_forward(
    out: Tensors,
    x: Tensor,
    target: Tensor,
    weight: Any,
    smoothing: float,
    ignore_index: int,
    reduction: str,
    *_: Any,
) -> None:
    loss, stats, divisor = out
    if _no_rows(x, loss, divisor):
        return
    rows, places = _rows((x, target, weight), (loss, stats))
    layouts, threads = itemgetter(*places)(rows.layouts), for_metal(rows.count, rows.length)
    library, inputs = _metal_inputs(
        (x, target, weight), rows, layouts, loss, smoothing, ignore_index
    )

    partials, reduces = stats, reduction != "none"
    if threads.splits > 1:
        partials = stats.new_empty(rows.count, threads.splits, 4)
        grid = threads.grid(rows.count * threads.splits)
        library.cross_entropy_partials(*inputs, partials, threads.splits, threads.chunk, **grid)
    grid = threads.grid(rows.count)
    sums = stats.new_empty(grid["threads"] // GROUP, 2)
    library.cross_entropy_rows(
        *inputs,
        loss,
        sums,
        stats,
        partials,
        *layouts[3:],
        threads.width,
        threads.splits,
        reduces,
        **grid,
    )
    if reduces:
        library.cross_entropy_reduce(
            sums,
            loss,
            or_else(divisor, stats),
            len(sums),
            divisor is not None,
            threads=GROUP,
            group_size=GROUP,
        )


def metal_backward(
    out: Tensors, x: Tensor, target: Tensor, weight: Any, grad: Tensor, stats: Tensor, divisor: Any,
    smoothing: float, ignore_index: int, *_: Any,
) -> None:  # fmt: skip
    dx, dtarget, dweight = out
    if not x.numel():
        dweight.zero_()
        return
    rows, places = _rows((x, target, weight), (grad, stats), (dx, dtarget))
    layouts = itemgetter(*places)(rows.layouts)
    library, inputs = _metal_inputs(
        (x, target, weight), rows, layouts, grad, smoothing, ignore_index
    )
    saved = grad, stats, or_else(divisor, stats), *layouts[3:5], divisor is not None
    if dx is not None or dtarget is not None:
        library.cross_entropy_backward(
            *inputs, *saved, or_else(dx, x), or_else(dtarget, target), *layouts[5:],
            dx is not None, dtarget is not None,
            threads=x.numel(), group_size=min(x.numel(), GROUP),
        )  # fmt: skip
    if dweight is not None:
        threads = for_metal(rows.length, rows.count)
        library.class_weight_gradient(
            *inputs, *saved, dweight, threads.width, **threads.grid(rows.length)
        )
