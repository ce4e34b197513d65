"""The choice of a product's tiles, and of how far to split K.

It depends on sizes and on the GPU, and never on a clock. So a first call starts at once, and the
sums keep their order from run to run.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from ...backends.triton import Gpu
from ..tiling import ENOUGH_GROUPS, cdiv, power_of_2

THIN = 64  # With no more rows or columns than this, a product waits for memory.
REUSED = 128  # An operand whose elements are used this often may be worth copying first.


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    descriptors: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of a launch."""
        blocks = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}


class Plan(NamedTuple):
    """Each of `tiles` tiles is computed in `splits` parts, which take `chunk` of K each."""

    tile: Tile
    tiles: int
    splits: int
    chunk: int


# Tiles, each with its speed on a large product as a share of the best speed for its dtype.
DESCRIPTORS = {
    Tile(128, 256, 64, 8, 4, True): 1.0,
    Tile(128, 128, 64, 4, 5, True): 0.95,
    Tile(64, 128, 64, 4, 5, True): 0.7,
}
# This one needs vectorised loads, which Triton makes only where sizes are multiples of 16.
VECTORISED = {Tile(128, 128, 64, 8, 3): 0.7}
POINTERS = {  # By the bytes of an element.
    2: {Tile(64, 128, 64, 4, 4): 0.55, Tile(64, 64, 64, 4, 4): 0.4},
    4: {Tile(128, 128, 32, 8, 3): 1.0, Tile(64, 64, 32, 4, 3): 0.65},
    8: {Tile(64, 64, 16, 4, 3): 1.0},
}

# Costs, counted in the multiply-adds that one multiprocessor does in that time.
DESCRIBING = 8e6  # Building the descriptors.
LAUNCH = 6e6  # A second kernel.
PARTIAL = 6  # Writing one partial sum, and reading it back.


@lru_cache(maxsize=4096)
def for_triton(
    m: int, n: int, k: int, batches: int, itemsize: int, aligned: bool, wide: bool, gpu: Gpu
) -> Plan:
    """Choose the plan that should finish first. A `wide` result has 32 bits or more."""
    if min(m, n) <= THIN:
        return _thin(m, n, k, batches, itemsize, gpu)

    def cost(plan: Plan, speed: float) -> float:
        # Programs run in waves of one for each multiprocessor, and the last may be nearly empty.
        waves = cdiv(plan.tiles * plan.splits, gpu.processors)
        # A tile's first loads and its epilogue take about as long as four steps.
        time = waves * plan.tile.m * plan.tile.n * (plan.chunk + 4 * plan.tile.k) / speed
        if plan.splits > 1:
            time += LAUNCH + PARTIAL * plan.splits * batches * m * n
        return time + DESCRIBING * plan.tile.descriptors

    speeds = POINTERS[itemsize]
    if aligned and itemsize == 2 and n % 16 == k % 16 == 0:
        speeds = speeds | VECTORISED
    if aligned and itemsize == 2 and gpu.capability >= 90 and batches == 1:
        speeds = speeds | DESCRIPTORS
    costs = {}
    for tile, speed in speeds.items():
        tiles = batches * cdiv(m, tile.m) * cdiv(n, tile.n)
        for splits in range(1, cdiv(3 * gpu.processors, tiles) + 1):
            # A persistent kernel keeps half a tile of the result in shared memory too.
            epilogue = tile.m * tile.n // 2 * (4 if wide or splits > 1 else 2) * tile.descriptors
            plan = _split(_fitted(tile, itemsize, gpu.shared_bytes - epilogue), tiles, k, splits)
            if plan.tile.stages >= 2:
                costs[plan] = cost(plan, speed)
    return min(costs, key=costs.__getitem__)


def for_few_rows(m: int, n: int, k: int, itemsize: int, gpu: Gpu) -> Tile | None:
    """Choose the tile of a kernel that streams B past 1 to 16 rows, if such a kernel suits."""
    # A long sum into few columns is better split across programs.
    if not 256 <= k <= min(max(4096, (8 if m == 1 else 4) * n), 2**30):
        return None
    columns = n / gpu.processors
    # With very many short sums, a tensor core saves even one row the cost of their reductions.
    if m == 1 and (itemsize == 4 or (itemsize == 2 and (k >= 1024 or columns <= 96))):
        # Long steps are the fastest, unless much of the last one would be masked.
        return Tile(1, 4, 2048 if k == 2048 or k >= 4096 else 512, 4, 1)
    if m > 16 or itemsize > 2:
        return None
    # The fewer the programs for each multiprocessor, the more loads each must have in flight.
    if columns <= 16:
        shape = 16, 256, 4, 4
    elif columns <= 32 and k >= 2048:
        shape = 32, 512, 4, 3
    elif m < 16 and columns <= 96:
        shape = (32, 256, 2, 3) if k >= 1536 else (16, 128, 2, 4)
    elif m < 16:
        shape = 32, 128, 2, 3
    else:  # There are enough programs for one warp each, which has no sums to share at the end.
        shape = (16, 256, 1, 3) if columns <= 32 else (32, 128, 1, 4)
    return _fitted(Tile(8 if m <= 8 else 16, *shape), itemsize, gpu.shared_bytes)


def _thin(m: int, n: int, k: int, batches: int, itemsize: int, gpu: Gpu) -> Plan:
    """Stream the large operand once, in one wave, with many loads in flight in each program."""
    short, long = max(power_of_2(min(m, n)), 16), 32 if k < 8192 else 64
    while long < 128 and batches * cdiv(max(m, n), long) > gpu.processors:
        long *= 2
    long = max(min(long, power_of_2(max(m, n))), short)
    depth = max(min(power_of_2(k) // 8, (512 if long <= 32 else 256) // itemsize), 16)
    warps = 2 if long <= 32 and depth <= 128 else 4
    shape = (short, long) if m <= n else (long, short)
    tile = _fitted(Tile(*shape, depth, warps, 6 if long < 128 else 4), itemsize, gpu.shared_bytes)
    tiles = batches * cdiv(m, tile.m) * cdiv(n, tile.n)
    # A second kernel pays only for a long sum.
    return _split(tile, tiles, k, min(gpu.processors // tiles, k // 1024) if k > 2048 else 1)


def _fitted(tile: Tile, itemsize: int, shared_bytes: int) -> Tile:
    """Drop the stages that shared memory cannot hold."""
    room = (shared_bytes - 1024) // ((tile.m + tile.n) * tile.k * itemsize)
    return tile._replace(stages=min(tile.stages, room))


def _split(tile: Tile, tiles: int, k: int, splits: int) -> Plan:
    chunk = max(cdiv(cdiv(k, tile.k), max(splits, 1)), 1) * tile.k
    return Plan(tile, tiles, max(cdiv(k, chunk), 1), chunk)


METAL = Tile(64, 64, 16, 4, 1)  # It agrees with kernel.metal, where a warp is a SIMD group.


def for_metal(m: int, n: int, k: int, batches: int) -> Plan:
    """Split K, into chunks of 1,024 or more, if the tiles are too few to fill the GPU."""
    tiles = batches * cdiv(m, METAL.m) * cdiv(n, METAL.n)
    return _split(METAL, tiles, k, min(ENOUGH_GROUPS // tiles, k // 1024))
