"""Results, and the JSON file that holds them."""

import json
import math
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 2  # Version 1 is the same without `flops` and `ceiling`.
RECORDED = Path(__file__).parent / "recorded" / "h100.json"

METHOD = (
    "Every result is compared with eager PyTorch's before it is timed. On CUDA, a time is the "
    "median over replays of a graph of several back-to-back calls; an implementation that waits "
    "for the device cannot be captured, and gets its summed kernel time from the profiler. On MPS "
    "it is a synchronised wall clock over many calls. Calls reuse their inputs, so small sizes run "
    "from the cache. The floor is the fewest bytes that the job must move, at the bandwidth of a "
    "256 MiB copy timed the same way in the same process. Where a row counts FLOPs, its ceiling "
    "is the best rate of torch.matmul on random square matrices of 4,096 and 8,192 rows, again in "
    "the same process, and its floor is the time at that rate if that is longer. On CUDA, such "
    "a row lets the GPU idle for a quarter of a second before each implementation. Host time is "
    "the wall clock per call without waiting for the device; a training step is the wall clock "
    "with it. Peak memory is what one call adds to its inputs, or for a step all that the model "
    "and optimizer hold. torch.compile runs with fullgraph=True and dynamic=False. FlagGems' "
    "autotuner gets 5 ms for each configuration."
)

Key = tuple[str, str, str, str]


class ResultsError(ValueError):
    """A results file cannot be read, or cannot take this machine's results."""


@dataclass(frozen=True)
class Timing:
    """One implementation's time, or the problem that kept it from being timed."""

    microseconds: float | None = None
    method: str | None = None
    peak_bytes: int | None = None
    problem: str | None = None


@dataclass
class Row:
    """One job, timed for each implementation. Host time and training steps have no floor."""

    op: str
    case: str
    dtype: str
    kind: str
    shape: list[int]
    bytes: int | None = None
    floor: float | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    flops: int | None = None
    ceiling: float | None = None  # In TFLOP/s.

    @property
    def key(self) -> Key:
        return self.op, self.case, self.dtype, self.kind

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def times(self) -> dict[str, float]:
        """Microseconds by implementation, for those that were timed."""
        return {name: t.microseconds for name, t in self.timings.items() if t.microseconds}

    def over_floor(self, implementation: str) -> float:
        if not self.floor or implementation not in self.times:
            raise LookupError(f"{' '.join(self.key)} has no floor, or no time for {implementation}")
        return self.times[implementation] / self.floor

    def tflops(self, implementation: str) -> float:
        """Return the rate of arithmetic, in TFLOP/s."""
        if not self.flops or implementation not in self.times:
            raise LookupError(f"{' '.join(self.key)} has no FLOPs, or no time for {implementation}")
        return self.flops / self.times[implementation] / 1e6

    def __str__(self) -> str:
        times = {"floor": self.floor, **self.times} if self.floor else self.times
        parts = [f"{name} {time:.1f}" for name, time in times.items()]
        parts += [f"{name} {t.problem}" for name, t in self.timings.items() if t.problem]
        return f"{' '.join(self.key)}: {', '.join(parts)}"


@dataclass
class Results:
    """Rows from one kind of hardware and one set of versions. Times are in microseconds."""

    hardware: str
    versions: dict[str, str]
    date: str
    method: str = METHOD
    rows: dict[Key, Row] = field(default_factory=dict)

    def add(self, row: Row) -> None:
        """Merge a row in. Implementations that were not timed this time keep their results."""
        old = self.rows.get(row.key)
        if old and (old.shape, old.bytes, old.flops) == (row.shape, row.bytes, row.flops):
            row = Row(**{**vars(row), "timings": old.timings | row.timings})
        self.rows[row.key] = row

    def continue_from(self, path: Path) -> None:
        """Take the rows of `path`, provided that they can be compared with new ones."""
        old = load(path)
        shared = [name for name in self.versions if name in old.versions]
        pairs = [("hardware", old.hardware, self.hardware)]
        pairs += [(name, old.versions[name], self.versions[name]) for name in shared]
        for name, theirs, ours in pairs:
            if theirs != ours:
                raise ResultsError(
                    f"{path} was recorded with {name} {theirs}, but this run has {ours}: "
                    "choose another file with --output"
                )
        self.versions, self.rows = old.versions | self.versions, old.rows

    def save(self, path: Path) -> None:
        """Replace `path` in one step, so that an interruption leaves the previous file whole."""
        head = {"format_version": FORMAT_VERSION, **vars(self)}
        lines = [f" {json.dumps(k)}: {json.dumps(v)}," for k, v in head.items() if k != "rows"]
        # One row a line keeps the file's history readable.
        rows = ",\n".join(f"  {json.dumps(_plain(row))}" for row in self.rows.values())
        text = "\n".join(["{", *lines, ' "rows": [', rows, " ]", "}", ""])
        path = Path(os.path.realpath(path))  # Before Python 3.13, `resolve` raises for a loop.
        temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.mps.get_name() if device.type == "mps" else platform.machine()


def for_this_machine(device: torch.device) -> Results:
    versions = {"torch": str(torch.__version__)}
    for name in ("triton", "op-by-op", "flag_gems", "liger_kernel", "transformers"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    if device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
    return Results(hardware_name(device), versions, date.today().isoformat())


def load(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())  # From bytes, json finds the encoding by itself.
        version = _typed(data["format_version"], int)
        if 1 <= version <= FORMAT_VERSION:
            rows = [_row(row) for row in _typed(data["rows"], list)]
            return Results(
                _typed(data["hardware"], str),
                {name: _typed(text, str) for name, text in _typed(data["versions"], dict).items()},
                _typed(data["date"], str),
                _typed(data["method"], str),
                {row.key: row for row in rows},
            )
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ResultsError(f"{path} is damaged, or is not a results file: {cause}") from error
    raise ResultsError(
        f"{path} has format version {version}, but this release reads versions 1 to "
        f"{FORMAT_VERSION}: upgrade op-by-op, or choose another file"
    )


def _plain(row: Row) -> dict[str, Any]:
    def short(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: float(f"{v:.5g}") if type(v) is float else v for k, v in items if v is not None}

    return asdict(row, dict_factory=short)


def _row(data: Any) -> Row:
    row = Row(**_typed(data, dict))
    for name in row.key:
        if not re.fullmatch("[a-z0-9_]+", _typed(name, str)):
            raise ValueError(f"{name!r} is not a row's name, which has only a-z, 0-9 and _")
    row.timings = {name: Timing(**t) for name, t in _typed(row.timings, dict).items()}
    numbers = [row.bytes, row.floor, row.flops, row.ceiling]
    numbers += [_typed(size, int) for size in _typed(row.shape, list)]
    for name, timing in row.timings.items():
        if (timing.microseconds is None) == (timing.problem is None):
            raise ValueError(f"{name} in {' '.join(row.key)} needs either a time or a problem")
        _typed(timing.problem or "", str)
        _typed(timing.method or "", str)
        numbers += [timing.microseconds, timing.peak_bytes]
    for number in numbers:
        if number is not None and not 0 <= _typed(number, int, float) < math.inf:
            raise ValueError(f"{' '.join(row.key)} holds the impossible figure {number}")
    return row


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {types[-1].__name__}, found {value!r:.40}")
    return value
