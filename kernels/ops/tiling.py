"""How rows are dealt out to Triton's programs and to Metal's threads.

The choice depends on sizes and on the GPU, and never on a clock, so sums keep their order.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ..backends import triton
from ..backends.triton import INTERPRETER, Gpu
from .rows import Rows

_helpers = triton.load(triton.__name__, "helpers")


def cdiv(a: int, b: int) -> int:
    """Divide, and round up."""
    return -(-a // b)


def power_of_2(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


@dataclass(frozen=True)
class Tiling:
    """A grid of `tiles` by `splits` programs. Each takes `chunk` columns of one tile of rows."""

    fits: bool  # Whether a row fits in one block.
    tiles: int
    splits: int
    chunk: int
    options: dict[str, Any]  # The tile's shape and the compiler's options, as a launch's keywords.

    @property
    def split_lanes(self) -> int:
        """How many lanes load a row's partial results.

        With fewer lanes than threads, Triton would repeat that reduction in every warp.
        """
        return max(power_of_2(self.splits), 32 * self.options["num_warps"] // self.options["ROWS"])


def tile(rows: Rows, height: int, block: int, per_warp: int) -> tuple[int, dict[str, Any]]:
    """Return how many tiles of `height` rows there are, and the keywords for such a tile."""
    height = min(height, power_of_2(rows.row_sizes[0]))
    tiles = cdiv(rows.row_sizes[0], height) * (rows.count // rows.row_sizes[0])
    warps = min(max(height * block // per_warp, 1), 16)
    # The kernels count on fused multiply-adds, which Triton 3.9 wants asked for by name.
    return tiles, {"ROWS": height, "BLOCK": block, "num_warps": warps, "enable_fp_fusion": True}


def least_height(rows: Rows) -> int:
    """If neighbours in memory belong to different rows, only a tile of many rows is coalesced."""
    return min(32, power_of_2(rows.row_sizes[0])) if rows.interleaved else 1


def tile_area(rows: Rows, on_gpu: int, gpu: Gpu) -> int:
    """The interpreter pays by the program, so it gets a few large tiles, but still several."""
    if gpu != INTERPRETER:
        return on_gpu
    return max(on_gpu, min(power_of_2(rows.count * rows.length) // 4, 2**17))


def stages(tile_bytes: int, gpu: Gpu) -> int:
    """A loop loads two tiles ahead if shared memory has room for them, and 16 KiB to spare."""
    return 3 if 2 * tile_bytes + 2**14 <= gpu.shared_bytes else 1


@lru_cache(maxsize=4096)
def for_triton(
    rows: Rows,
    dtype: torch.dtype,
    column_bytes: int,
    gpu: Gpu,
    longest: int = 16384,
    writes_rows: bool = True,
) -> Tiling:
    """Choose the regime, and its tiles.

    Arithmetic is in `dtype`, and the kernel loads `column_bytes` for each element. Rows of up to
    `longest` float32 values stay in registers. A kernel that `writes_rows` reads longer ones twice.
    """
    n, height = rows.length, least_height(rows)
    widest = min(longest, 8192 if height > 1 else longest) * 4 // max(dtype.itemsize, 4) // height
    common = {"FLOAT": triton.float_type(dtype)}

    # Many short rows share a program, and a row that fits has one to itself.
    if n <= widest:
        block = power_of_2(n)
        area, per_warp = 4096, 1024 if column_bytes < 8 else 512
        # Several threads share a tiny row, and more warps hide their shuffles.
        if n <= 32 and not rows.interleaved:
            area, per_warp = 1024, 256
        height = max(height, tile_area(rows, area, gpu) // block)
        tiles, options = tile(rows, height, block, per_warp)
        return Tiling(True, tiles, 1, block, options | common)

    # A longer row loops. If it is read twice, large blocks are better: fewer rows are then in
    # flight, and the L2 cache still holds more of each when its second pass begins.
    block = min(4096, max(widest, 4096 // height))
    if writes_rows and n >= 2**16:
        block = max(block, min(2**16 // power_of_2(column_bytes), widest))
    tiles, options = tile(rows, height, block, 1024)
    if tiles >= gpu.processors:
        options["STAGES"] = stages(height * block * column_bytes, gpu)
        return Tiling(False, tiles, 1, cdiv(n, block) * block, options | common)

    # Too few rows to fill the GPU are split, to make about four programs for each multiprocessor.
    wanted = cdiv(4 * gpu.processors, tiles)
    block = min(max(power_of_2(n * height // wanted) // 2, 1024), 4096) // height
    chunk = cdiv(cdiv(n, block), wanted) * block
    tiles, options = tile(rows, height, block, 512)
    return Tiling(False, tiles, cdiv(n, chunk), chunk, options | common | {"STAGES": 1})


def sum_partials(partials: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Launch the Triton kernel that adds up the rows of `partials`, into a contiguous `total`."""
    count, n = partials.shape
    height = min(power_of_2(count), 512)
    block = 4096 // height
    _helpers.sum_partials[(cdiv(n, block),)](partials, total, count, n, ROWS=height, BLOCK=block)
    return total


# These two agree with helpers.metal.
GROUP, PER_THREAD = 256, 16
ENOUGH_GROUPS = 256  # To fill the largest Apple GPU several times over.


@dataclass(frozen=True)
class Threads:
    """`width` threads share a row, or one of the `splits` chunks of `chunk` columns of a row."""

    fits: bool  # Whether those threads can keep the row in their registers.
    width: int
    splits: int
    chunk: int

    def grid(self, rows: int) -> dict[str, int]:
        """Return the keywords that launch whole threadgroups for this many rows or chunks."""
        return {"threads": cdiv(rows * self.width, GROUP) * GROUP, "group_size": GROUP}


def for_metal(count: int, n: int) -> Threads:
    """Choose the regime for `count` rows of length n."""
    if n <= GROUP * PER_THREAD:  # About four values a thread, so that short rows share a group.
        return Threads(True, min(power_of_2(cdiv(n, 4)), GROUP), 1, n)
    chunk = max(cdiv(n, cdiv(ENOUGH_GROUPS, count)), GROUP * PER_THREAD)
    return Threads(False, GROUP, cdiv(n, chunk), chunk)
