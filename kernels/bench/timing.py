"""Clocks for a GPU. Every implementation and the floor are timed by the same one."""

import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from ..runtime.private import stop_allocating_to_pool

Work = Callable[[], object]

BUDGET = 0.02  # Seconds of timed work for one measurement.


class Timer:
    """A wall clock around many calls, with the device drained before and after. Used for MPS."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Make, warm up and time all work inside this block."""
        yield

    def release(self) -> None:
        """Give back the memory that timing has set aside."""

    def rest(self) -> None:
        """Let the device's clock recover from heavy arithmetic."""

    def wall(self, work: Work, calls: int, drain: bool = True) -> float:
        """Return the microseconds a call takes, or without `drain` those that the host spends."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if drain:
            self.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    def time(self, work: Work) -> tuple[float, str]:
        """Return the microseconds that the device needs for one call, and the method used."""
        calls = _clip(BUDGET * 1e6 / self.wall(work, 2), 2, 200)
        return statistics.median(self.wall(work, calls) for _ in range(5)), "wall clock"

    def host_time(self, work: Work) -> tuple[float, str]:
        # Few enough calls that the launch queue never fills and makes the host wait.
        calls = _clip(BUDGET * 1e6 / self.wall(work, 5, drain=False), 2, 100)
        times = [self.wall(work, calls, drain=False) for _ in range(9)]
        return statistics.median(times), "host clock"

    def step_time(self, work: Work) -> tuple[float, str]:
        """Time a training step as its user would, with the host's share."""
        self.wall(work, 2)
        return statistics.median(self.wall(work, 3) for _ in range(3)), "wall clock"

    def peak_bytes(self, work: Work) -> int | None:
        """Return the most memory that one call adds, its results included, if the device tells."""
        return None

    def bandwidth(self, size: int = 2**28) -> float:
        """Return the bytes per microsecond, read plus written, of a copy of `size` bytes."""
        source = torch.empty(size // 4, dtype=torch.float32, device=self.device)
        source.normal_(generator=torch.Generator(self.device))
        target = torch.empty_like(source)
        # `copy_` may go to a copy engine that is slower than a kernel, so both are tried.
        # The first round also wakes the GPU up.
        copies = [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
        return 2 * size / min(self.time(copy)[0] for copy in copies * 2)

    def ceiling(self, dtype: torch.dtype) -> float:
        """Return the TFLOP/s of PyTorch's matrix product at its best."""

        def rate(n: int) -> float:
            # Zeros would draw less power, and let the GPU's clock run faster than in real work.
            a, b = pair = torch.empty(2, n, n, dtype=dtype, device=self.device)
            pair.normal_(generator=torch.Generator(self.device))
            self.rest()
            return 2 * n**3 / self.time(lambda: a @ b.T)[0] / 1e6

        return max(map(rate, (4096, 8192)))


class CudaTimer(Timer):
    """Replays a CUDA graph of several calls, so that no Python runs while the clock does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Each graph takes over the memory pool of the one before, which is kept alive for that.
        self.previous: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        # The default stream cannot be captured, and backward runs on the stream of its forward.
        with torch.cuda.device(self.device):
            self.synchronize()
            try:
                with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
                    yield
            finally:
                with suppress(RuntimeError):  # A kernel that broke the device has been reported.
                    self.release()

    def release(self) -> None:
        self.synchronize()
        self.previous = None
        torch.cuda.empty_cache()

    def rest(self) -> None:
        # Tensor cores reach the power limit, which slows whatever is timed straight after them.
        self.synchronize()
        time.sleep(0.25)

    def time(self, work: Work) -> tuple[float, str]:
        work()
        if not _waits_for_device(work):
            # About 2 ms a replay makes the cost of starting one small beside the work in it.
            calls = _clip(2000 / self.wall(work, 2), 2, 50)
            if graph := self._capture(work, calls):
                return self._replay(graph) / calls, "graph replay"
        if not (times := self.kernel_times(work)):
            raise RuntimeError("it cannot be captured in a graph, and the profiler saw no kernel")
        return sum(times.values()), "kernel time"

    def peak_bytes(self, work: Work) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def _capture(self, work: Work, calls: int) -> torch.cuda.CUDAGraph | None:
        # Not `torch.cuda.graph`, which empties the allocator's cache before every capture.
        graph = torch.cuda.CUDAGraph()
        pool = self.previous.pool() if self.previous else torch.cuda.graph_pool_handle()
        self.synchronize()
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        try:
            try:
                for _ in range(calls):
                    work()
            finally:
                graph.capture_end()
        except RuntimeError:
            # A broken capture leaves the allocator recording into the pool, and the default random
            # generator believing that it is still captured. One good capture resets the generator.
            with suppress(RuntimeError):
                stop_allocating_to_pool(pool)
            self.previous = torch.cuda.CUDAGraph()
            self.previous.capture_begin(capture_error_mode="relaxed")
            torch.zeros(1, device=self.device)
            self.previous.capture_end()
            return None
        self.previous = graph
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> float:
        replays = _clip(BUDGET * 1e6 / self.wall(graph.replay, 1), 5, 25)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        graph.replay()  # Keeps the GPU busy while the host queues the rest.
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        self.synchronize()
        return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))

    def kernel_times(self, work: Work, calls: int = 5) -> dict[str, float]:
        """Return the microseconds of one call that the GPU spends in each kernel."""
        self.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.wall(work, calls)
        times: dict[str, float] = defaultdict(float)
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
                times[event.name] += event.time_range.elapsed_us() / calls
        return times


def timer_for(device: torch.device) -> Timer | None:
    """Return the clock for `device`. On a CPU it would only measure an interpreter: None."""
    if device.type == "cuda":
        return CudaTimer(device)
    return Timer(device) if device.type == "mps" else None


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the advice that the compiler, the profiler and other libraries give on first use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@cache
def _side_stream(index: int) -> Any:
    return torch.cuda.Stream(index)


def _waits_for_device(work: Work) -> bool:
    """Find a `.item()` or the like beforehand, because one inside a capture breaks the capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError:
        return True  # Any other error comes again when the work is profiled.
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


def _clip(count: float, low: int, high: int) -> int:
    return min(max(math.ceil(count), low), high)
