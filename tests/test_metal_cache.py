"""The host build in its surroundings: a damaged cache, a bad disk, threads and forks."""

import errno
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import op_by_op as kernels
from op_by_op.backends import metal
from op_by_op.backends.metal.host import build, compile_shader, compiler

FILL = "kernel void fill(device float* out, uint i [[thread_position_in_grid]]) { out[i] = 7; }"
FORK = multiprocessing.get_context("fork")

pytestmark = [
    pytest.mark.skipif(not compiler(), reason="no C++ compiler"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


def fills(source=FILL):
    out = torch.zeros(3)
    compile_shader(source).fill(out)
    return out.tolist() == [7, 7, 7]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache. The scheduler is loaded first, so that only kernels land in it."""
    assert fills()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "op-by-op" / "metal-host"


def succeeds_in_a_child(function):
    child = FORK.Process(target=lambda: sys.exit(not function()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def python(script, *launcher, **variables):
    prelude = "import os, subprocess, sys, pytest\nfrom test_metal_cache import *\n"
    here = Path(__file__).parent
    search = os.pathsep.join([str(here), str(here.parent), os.getenv("PYTHONPATH", str(here))])
    command = [*launcher, sys.executable, "-c", prelude + script]
    environment = os.environ | {"PYTHONPATH": search} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_cache_is_shared_by_threads_and_spares_the_compiler(cache, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(fills, [FILL] * 3))
    (entry,) = cache.iterdir()
    assert {path.suffix for path in entry.iterdir()} == {".so"}
    assert not fills(FILL.replace("7", "8"))
    monkeypatch.delattr(subprocess, "Popen")
    assert fills()


def test_the_cache_tells_processors_apart(cache, monkeypatch):
    assert fills()
    monkeypatch.setattr(build, "CONTRACT", ["-ffp-contract=off"])
    assert fills()
    assert len(list(cache.rglob("*.so"))) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:1024], lambda data: data[:1024].ljust(len(data), b"\0")],
    ids=["empty", "cut short", "zeroed"],
)
def test_a_damaged_library_is_rebuilt(cache, monkeypatch, damage):
    assert succeeds_in_a_child(fills)
    (path,) = cache.rglob("*.so")
    path.write_bytes(damage(path.read_bytes()))
    assert succeeds_in_a_child(fills)  # Loading it would kill the process.
    monkeypatch.delattr(subprocess, "Popen")
    assert fills()


@pytest.mark.parametrize(
    ("message", "error", "explanation"),
    [
        ("a.s: Fatal error: can't write 9 bytes: 'No space left on device'", OSError, "no space"),
        ("kernels.cpp:1:1: error: failed to create 'o': NoSpaceLeft", OSError, "no space"),
        ("ld: final link failed: Disk quota exceeded", OSError, "no space"),
        ("g++: fatal error: Killed signal terminated program cc1plus", RuntimeError, "Killed"),
        ("a:1:1: error: no x\n    1 | x; // No space left in the tile.", SyntaxError, "no x"),
    ],
)
def test_only_a_fault_in_the_source_is_a_syntax_error(
    cache, monkeypatch, message, error, explanation
):
    failing = [shutil.which("sh"), "-c", 'echo "$0" >&2; exit 1', message]
    monkeypatch.setattr(build, "compiler", lambda: failing)
    with pytest.raises(error, match=explanation):
        fills()
    assert list(cache.iterdir()) == []


def check_small_and_noexec_disks():
    """Mount disks on the cache folder. This needs a mount namespace of its own."""
    folder = os.environ["XDG_CACHE_HOME"]
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", folder], check=True)
    # As the disk grows, one step of the build after another is the one that fails.
    for size in range(4, 4096, 8):
        subprocess.run(["mount", "-o", f"remount,size={size}k", folder], check=True)
        try:
            assert fills()
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC and folder in str(error)
    assert 4 < size < 4000
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec", "tmpfs", folder], check=True)
    with pytest.raises(OSError, match="noexec, set XDG_CACHE_HOME"):
        fills(FILL + "// Not loaded before.")


def test_a_full_disk_and_a_noexec_disk(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    steps = 'mount -t tmpfs tmpfs "$0" && mount -o remount,size=4k "$0"'
    probe = [*private, "sh", "-c", steps, tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot mount a disk here")
    python("check_small_and_noexec_disks()", *private, XDG_CACHE_HOME=str(tmp_path))


def test_without_a_cache_a_child_may_exit_and_nothing_is_left_behind(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    script = """
assert fills()
if os.fork() == 0:
    sys.exit()  # Unlike a child of multiprocessing, this one runs the exit handlers.
os.wait()
assert fills(FILL + "// Not built before.")
"""
    python(script, XDG_CACHE_HOME=str(tmp_path / "file"), TMPDIR=str(tmp_path / "tmp"))
    assert list(tmp_path.rglob("op-by-op*")) == []


@pytest.mark.skipif(metal.DEVICE != "cpu", reason="the ops do not use the host build here")
def test_a_loaders_worker_calls_an_op_while_the_parent_is_inside_a_kernel():
    def softmax(x):
        with kernels.backend("metal"):
            return kernels.softmax(x, 0)

    # The last thread spins until it is let go, while all the others wait at the barrier.
    hold = compile_shader("""
        kernel void hold(device volatile int* flags, uint i [[thread_position_in_grid]]) {
          if (i == 255) for (flags[0] = 1; !flags[1];) {}
          metal::threadgroup_barrier(metal::mem_flags::mem_none);
        }""").hold
    flags, rows = torch.zeros(2, dtype=torch.int32), torch.randn(2, 40)
    options = {"num_workers": 1, "multiprocessing_context": FORK, "timeout": 60}
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(hold, flags, threads=256)
        try:
            while not (flags[0] or held.done()):
                time.sleep(0.01)
            results = list(DataLoader(rows, batch_size=None, collate_fn=softmax, **options))
        finally:
            flags[1] = 1
        held.result()
    torch.testing.assert_close(torch.stack(results), rows.softmax(1))


def test_a_fork_while_a_compiler_starts_holds_up_neither_process(cache, monkeypatch):
    pipe, opened, parent_finished = os.pipe, threading.Event(), FORK.Event()

    def slow_pipe():
        ends = pipe()
        if threading.current_thread().name.startswith("compiling") and not opened.is_set():
            opened.set()
            time.sleep(0.3)
        return ends

    monkeypatch.setattr(os, "pipe", slow_pipe)
    with ThreadPoolExecutor(1, "compiling") as pool:
        compiling = pool.submit(fills)
        compiling.add_done_callback(lambda _: parent_finished.set())
        assert opened.wait(30)
        assert succeeds_in_a_child(lambda: fills() and parent_finished.wait(30))
        assert compiling.result()
