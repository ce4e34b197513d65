"""Fill Inductor's and Triton's disk caches from several processes, before anything is timed."""

import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..runtime.choice import backend, current
from ..runtime.private import set_inductor_processes
from .cases import all_cases
from .results import Key
from .runner import Runner
from .timing import Timer, quiet

MEMORY_PER_JOB = 5 * 2**30


def default_jobs(device: torch.device, tasks: int) -> int:
    """Use as many processes as the cores and the GPU's memory allow, if starting them pays."""
    if device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    jobs = min(len(os.sched_getaffinity(0)), free // MEMORY_PER_JOB, tasks // 4)
    return jobs if jobs > 1 else 0


def compile_in_this_process() -> None:
    """Keep Inductor from starting a process for every core, in every one of ours."""
    set_inductor_processes(1)


def compile_ahead(
    tasks: list[tuple[Key, str]],
    runner: Runner,
    jobs: int,
    timeout: float,
    advance: Callable[[int], object],
) -> int:
    """Run each (row, implementation) once, and return how many were tried before the timeout."""
    # The slowest first, so that no process is left working alone at the end.
    tasks = sorted(
        tasks,
        key=lambda task: (task[0][3] != "step", task[1] != "compile", "backward" not in task[0][3]),
    )
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    taken, done = context.Value("i", 0), context.RawArray("b", len(tasks))
    arguments = (tasks, taken, done, current(), runner.timer.device, runner.limit)
    workers = [context.Process(target=_work, args=arguments, daemon=True) for _ in range(jobs)]
    deadline, reported = time.monotonic() + timeout, 0
    try:
        for worker in workers:
            worker.start()
        running = True
        while running and reported < len(tasks) and time.monotonic() < deadline:
            time.sleep(0.2)
            running = any(worker.is_alive() for worker in workers)
            if fresh := sum(done) - reported:
                advance(fresh)
                reported += fresh
    finally:
        # Nothing else may be on the GPU once timing starts.
        started = [worker for worker in workers if worker.pid]
        for worker in started:
            worker.kill()
        for worker in started:
            worker.join()
    return reported


def _work(
    tasks: list[tuple[Key, str]],
    taken: Any,
    done: Any,
    backend_name: str,
    device: torch.device,
    limit: int | None,
) -> None:
    compile_in_this_process()
    torch.set_num_threads(1)
    cases, runner = {case.key: case for case in all_cases()}, Runner(Timer(device), limit)
    with quiet(), backend(backend_name), suppress(KeyboardInterrupt):
        while device.type != "cuda" or runner.device_works():
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(tasks):
                return
            key, name = tasks[index]
            with suppress(Exception):  # The timed run meets the same error, and reports it.
                runner.warm(cases[key], name)
                torch.cuda.empty_cache()
            done[index] = 1
