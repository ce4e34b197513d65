"""The commands end without a traceback when they are interrupted, or given a bad folder."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from op_by_op.__main__ import main
from op_by_op.book import export

ROOT = Path(__file__).parent.parent
# A stand-in for Jupyter Book. It waits to be interrupted, unless the folder holds a file `status`.
JUPYTER_BOOK = """
import pathlib, sys, time
def main():
    print("a warning", file=sys.stderr)
    if pathlib.Path("status").exists():
        sys.exit(int(pathlib.Path("status").read_text()))
    pathlib.Path("_build").mkdir()
    time.sleep(60)
"""


@pytest.fixture
def book(tmp_path, monkeypatch):
    """A new folder to build in, with the stand-in installed."""
    package = tmp_path / "site" / "jupyter_book"
    (package / "cli").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "cli" / "main.py").write_text(JUPYTER_BOOK)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    return tmp_path / "book"


def test_after_ctrl_c_or_a_failure_the_book_is_built_again(book, capsys):
    # A background job inherits an ignored SIGINT, so the handler is set as in a terminal.
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from op_by_op.__main__ import main
sys.exit(main(["book", {str(book)!r}]))
"""
    options = {"cwd": ROOT, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as command:
        while not (book / "_build").exists():
            assert command.poll() is None, command.stderr.read()
            time.sleep(0.05)
        os.killpg(command.pid, signal.SIGINT)  # A terminal signals the whole group.
        errors = command.stderr.read()
    assert command.returncode == 130
    assert "Interrupted" in errors and "Traceback" not in errors

    (book / "_toc.yml").write_text("edited")
    for status in (1, 0):
        (book / "status").write_text(str(status))
        assert main(["book", str(book)]) == status
        assert "a warning" in capsys.readouterr().err
    assert (book / "_toc.yml").read_text() == "edited"
    assert main(["book", str(book)]) == 2


def test_ctrl_c_while_the_sources_are_written_leaves_nothing(book, monkeypatch):
    monkeypatch.setattr(export.shutil, "copytree", Mock(side_effect=KeyboardInterrupt))
    assert interrupted(["book", str(book)])
    assert not book.exists()


def interrupted(arguments):
    try:
        return main(arguments) == 130
    except KeyboardInterrupt:  # It would stop pytest itself.
        return False


@pytest.mark.parametrize(
    ("command", "step"),
    [("check", "op_by_op.checking.suite.check"), ("bench", "op_by_op.bench.timing.timer_for")],
)
def test_ctrl_c_ends_the_other_commands(monkeypatch, capsys, command, step):
    monkeypatch.setattr(step, Mock(side_effect=KeyboardInterrupt))
    assert interrupted([command])
    assert capsys.readouterr().err == "Interrupted.\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [("~nouser/x", "no home folder for ~nouser"), ("x" * 300, "too long"), ("loop", "exists")],
    ids=["unknown user", "long name", "loop of links"],
)
def test_a_folder_that_cannot_exist(book, tmp_path, monkeypatch, capsys, name, message):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    assert main(["book", name]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["loop", "site"]


def test_a_reader_may_close_the_pipe(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["bench", "--list", "--op", "relu"]) == 141
