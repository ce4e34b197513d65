"""`python -m op_by_op book DIR`: writes the book's sources to a folder and builds them there."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .sources import PACKAGE

_PARTS = ("_config.yml", "_toc.yml", "_static", "chapters")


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
    except BaseException:
        for part in _PARTS:
            shutil.rmtree(directory / part, ignore_errors=True)
            (directory / part).unlink(missing_ok=True)
        if not existed:
            directory.rmdir()
        raise


def main(directory: str | os.PathLike[str]) -> int:
    """Write the sources to `directory`, run every chapter and build the site. Returns a status."""
    target = Path(directory).expanduser().absolute()
    try:
        _require_empty(target)
        if importlib.util.find_spec("jupyter_book") is None:
            raise ModuleNotFoundError('building needs Jupyter Book: install "op-by-op[book]"')
        write_sources(target)
    except (OSError, ModuleNotFoundError) as error:
        print(f"nothing was written: {error}", file=sys.stderr)
        return 2
    print(f"Wrote the sources to {target}. Running every chapter takes some minutes.", flush=True)
    # The jupyter-book script need not be on PATH, and the package has no __main__.
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    if subprocess.run([*command, "build", "-W", "--all", "."], cwd=target).returncode:
        print(f"the build failed; the sources in {target} are complete", file=sys.stderr)
        return 1
    print(f"Open {target / '_build' / 'html' / 'index.html'}")
    return 0
