"""Find a C++ compiler, run it, and keep the libraries that it builds."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from .translate import SOURCE_NAME, translate

HERE = Path(__file__).parent

CODE = ["-O1", "-g0", "-fPIC", "-fno-strict-aliasing", "-fno-sanitize=all"]
# Metal contracts `a * b + c` to a fused multiply-add (FMA). At -O1, g++ needs the second flag too.
CONTRACT = ["-ffp-contract=fast", "-fexpensive-optimizations"]
# Every arm64 has the instruction, and so has every x86-64 on which PyTorch uses AVX2 or AVX-512.
if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    CONTRACT += ["-mfma"]
METAL = [
    *("-std=c++14", "-nostdinc", f"-I{HERE / 'include'}", "-pedantic-errors"),
    *("-Werror=return-type", "-Wno-attributes", "-fsigned-char", "-fwrapv", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fvisibility=hidden"),
]
# Python has loaded the C library already. Linking it again would make zig build its own copy.
LINK = ["-shared", "-nostdlib"]
if sys.platform == "darwin":
    LINK += ["-lSystem", "-Wl,-undefined,dynamic_lookup"]

Command = tuple[str, ...]


def compiler() -> list[str] | None:
    """The command that compiles Metal source on this machine, or None. Nothing is run."""
    wheel = importlib.util.find_spec("ziglang")
    if wheel and wheel.origin and (zig := shutil.which("zig", path=Path(wheel.origin).parent)):
        # `zig c++` would first build libc++. zig targets this very processor unless told not to,
        # and several machines may share one cache.
        return [zig, "cc", "-mcpu=baseline"]
    for words in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["clang++"], ["g++"]):
        if words and (path := shutil.which(words[0])):
            return [path, *words[1:]]
    return None


def load_shader(command: Command, source: str) -> ctypes.CDLL:
    """Load the library for a Metal source, building it unless it is in the cache."""

    def make(folder: Path) -> None:
        text = f'#line 1 "{SOURCE_NAME}"\n{source}\n'
        (folder / "source.cpp").write_text(text)
        (folder / SOURCE_NAME).write_text(source)  # g++ quotes this file in its messages.
        expanded = _run(command, [*METAL, "-E", "source.cpp"], folder, SyntaxError)
        (folder / "kernels.cpp").write_text(translate(expanded))
        flags = [*METAL, *CODE, *CONTRACT, *LINK]
        _run(command, [*flags, "kernels.cpp", "-o", "out.so"], folder, SyntaxError)

    return _load(command, f"{CONTRACT} {source}", make)


@functools.cache
def load_scheduler(command: Command, portable: bool = False) -> ctypes.CDLL:
    """Load the scheduler. `portable` asks for ucontext even where there is a faster switch."""
    portable = portable or (sys.platform, platform.machine()) != ("linux", "x86_64")
    flags = ["-DUSE_UCONTEXT"] if portable else []

    def make(folder: Path) -> None:
        # Two steps, because zig hides the C library's headers when it sees -nostdlib.
        files = ["-x", "c", str(HERE / "scheduler.c"), "-o", "out.o"]
        _run(command, [*CODE, *flags, "-c", *files], folder, RuntimeError)
        _run(command, [*CODE, *LINK, "out.o", "-o", "out.so"], folder, RuntimeError)

    return _load(command, f"scheduler {flags}", make)


def _run(command: Command, arguments: list[str], folder: Path, error: type[Exception]) -> str:
    # zig's own cache would keep a second copy of everything, and needs a writable home.
    env = os.environ | {f"ZIG_{scope}_CACHE_DIR": str(folder) for scope in ("LOCAL", "GLOBAL")}
    done = subprocess.run(
        [*command, *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise error(done.stderr.strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


def _load(command: Command, content: str, make: Callable[[Path], None]) -> ctypes.CDLL:
    key = hashlib.sha256(_fingerprint(command) + content.encode()).hexdigest()[:32]
    cache = _cache_folder()
    path = cache / f"{key}.so"
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        pass  # Not built yet, or damaged.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        make(Path(folder))
        # The rename is atomic, so processes that race to build one library all load a whole one.
        os.replace(Path(folder, "out.so"), path)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if "symbol" in str(error):
            raise SyntaxError(f"a function is declared but never defined: {error}") from None
        raise


@functools.cache
def _fingerprint(command: Command) -> bytes:
    """A hash of everything but the source that a built library depends on."""
    program = os.stat(command[0])
    facts = (command, program.st_size, program.st_mtime_ns, platform.machine(), sys.platform)
    digest = hashlib.sha256(repr(facts).encode())
    for path in sorted([*HERE.glob("*.py"), *HERE.glob("*.c"), *HERE.glob("include/*")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _cache_folder() -> Path:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default)
    folder = Path(root, "op-by-op", "metal-host")
    try:
        if folder.is_absolute():
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    except OSError:
        pass
    return Path(_private_folder().name)


@functools.cache
def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    # We load code from here, so a fixed name that another user could create first will not do.
    return tempfile.TemporaryDirectory(prefix="op-by-op-")
