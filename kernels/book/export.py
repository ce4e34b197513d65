"""`python -m op_by_op book DIR`: writes the book's sources to a folder and builds them there."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .sources import PACKAGE

_PARTS = ("_config.yml", "_toc.yml", "_static", "chapters")
# Marks a folder whose sources are complete, and whose build has not yet succeeded.
_UNFINISHED = ".unfinished"


def _home() -> Path:
    """A wheel carries the sources inside the package; a checkout has them beside it."""
    for home in (PACKAGE / "book" / "site", PACKAGE.parent):
        if all((home / part).exists() for part in _PARTS):
            return home
    raise FileNotFoundError("this copy of the package does not carry the book's sources")


def _require_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise FileExistsError(f"{directory} is not an empty folder; choose a new or empty one")


def write_sources(directory: Path) -> None:
    """Fill a new or empty folder with the book's sources, or leave it as it was."""
    home = _home()
    existed = directory.exists()
    _require_empty(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        for part in _PARTS:
            if (home / part).is_dir():
                junk = shutil.ignore_patterns(".*", "__pycache__")
                shutil.copytree(home / part, directory / part, ignore=junk)
            else:
                shutil.copyfile(home / part, directory / part)
        (directory / _UNFINISHED).touch()
    except BaseException:
        for part in (_UNFINISHED, *_PARTS):
            shutil.rmtree(directory / part, ignore_errors=True)
            (directory / part).unlink(missing_ok=True)
        if not existed:
            directory.rmdir()
        raise


def _expanded(directory: str | os.PathLike[str]) -> Path:
    try:
        return Path(directory).expanduser().absolute()
    except RuntimeError:
        raise FileNotFoundError(f"there is no home folder for {Path(directory).parts[0]}") from None


def _build(directory: Path) -> bool:
    """Run Jupyter Book, and say whether it succeeded."""
    # The jupyter-book script need not be on PATH, and the package has no __main__.
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command += ["build", "-W", "--all", "."]
    # Ctrl-C reaches Jupyter Book too. Its errors pass through us, so its traceback is never shown.
    with subprocess.Popen(
        command, cwd=directory, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as build:
        try:
            for line in build.stderr or ():
                sys.stderr.write(line)
            return build.wait() == 0
        finally:
            build.kill()


def main(directory: str | os.PathLike[str]) -> int:
    """Write the sources to `directory`, run every chapter and build the site. Returns a status.

    After a build that failed or was interrupted, the sources are built again as they are.
    """
    try:
        target = _expanded(directory)
        if not (written := (target / _UNFINISHED).exists()):
            _require_empty(target)
        if importlib.util.find_spec("jupyter_book") is None:
            raise ModuleNotFoundError('building needs Jupyter Book: install "op-by-op[book]"')
        if not written:
            write_sources(target)
    except (OSError, ModuleNotFoundError) as error:
        print(f"nothing was written: {error}", file=sys.stderr)
        return 2
    print(f"The sources are in {target}. Running every chapter takes some minutes.", flush=True)
    again = f"The same command builds the sources in {target} again."
    try:
        succeeded = _build(target)
    except KeyboardInterrupt:
        print(f"\nInterrupted. {again}", file=sys.stderr)
        return 130
    if not succeeded:
        print(f"The build failed. {again}", file=sys.stderr)
        return 1
    (target / _UNFINISHED).unlink(missing_ok=True)
    print(f"Open {target / '_build' / 'html' / 'index.html'}")
    return 0
