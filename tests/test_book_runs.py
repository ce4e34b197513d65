"""What a green run of the chapters proves, shown by running notebooks that should not be green."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook, new_output

import op_by_op as kernels
from op_by_op import book
from op_by_op.book import refresh

ROOT = Path(__file__).parents[1]
RELU = ROOT / "chapters/relu.ipynb"
WITHOUT_TRITON = ROOT / "tests/without_triton"


def environment(*first_on_path):
    path = os.pathsep.join([*map(str, first_on_path), os.environ["PYTHONPATH"]])
    return {**os.environ, "PYTHONPATH": path, "PYTEST_ADDOPTS": ""}


def nbval(notebook, *first_on_path):
    command = [sys.executable, "-m", "pytest", "--nbval", "-p", "no:cacheprovider", "-rA", "-q"]
    return subprocess.run(
        [*command, "--color=no", notebook.name],
        cwd=notebook.parent,
        env=environment(*first_on_path),
        capture_output=True,
        text=True,
    )


def write(folder, *cells):
    """A notebook of (source, stored stdout) pairs, beside the project's conftest."""
    notebook = new_notebook()
    for count, (source, printed) in enumerate(cells, 1):
        outputs = [new_output("stream", name="stdout", text=printed)] if printed else []
        notebook.cells.append(new_code_cell(source, execution_count=count, outputs=outputs))
    nbformat.write(notebook, folder / "trial.ipynb")
    shutil.copy(ROOT / "conftest.py", folder)
    return folder / "trial.ipynb"


def test_a_failed_assertion_and_a_stale_output_each_fail(tmp_path):
    result = nbval(write(tmp_path, ("print(1)", "1\n"), ("assert 0", ""), ("print(2)", "1\n")))
    assert result.returncode == 1
    assert "2 failed, 1 passed" in result.stdout, result.stdout


def test_a_cell_is_left_out_only_where_its_backend_is_absent(tmp_path):
    notebook = write(
        tmp_path,
        ("from op_by_op import book\nbook.setup()", ""),
        ('book.needs("triton")\nimport triton\nprint(triton.cdiv(5, 2))', "3\n"),
        ('book.needs("metal")\nprint("stale")', "fresh\n"),
        ('assert 0\nbook.needs("triton")', ""),
    )
    result = nbval(notebook, WITHOUT_TRITON)
    assert "2 failed, 1 passed, 1 skipped" in result.stdout, result.stdout
    assert "Left out: Triton is not installed" in result.stdout


def test_refresh_stores_the_same_text_each_time_and_no_picture(tmp_path):
    source = """\
import random
from IPython.display import display
display({"text/plain": "[figure]", "text/html": str(random.random()), "image/png": ""}, raw=True)"""
    notebook = write(tmp_path, (source, "stale\n"))
    refresh.refresh(notebook)
    first = notebook.read_bytes()
    refresh.refresh(notebook)
    assert notebook.read_bytes() == first
    (output,) = nbformat.read(notebook, 4).cells[0].outputs
    assert output.data == {"text/plain": "[figure]"}


@pytest.mark.parametrize("source", ["assert 0", "import warnings; warnings.warn('careful')"])
def test_refresh_leaves_a_failing_notebook_alone(tmp_path, source):
    notebook = write(tmp_path, (source, "kept\n"))
    before = notebook.read_bytes()
    assert refresh.main([str(notebook)]) == 1
    assert notebook.read_bytes() == before


@pytest.mark.parametrize(("backend", "file"), [("triton", "kernel.py"), ("metal", "kernel.metal")])
def test_one_changed_comparison_fails_the_chapter(tmp_path, backend, file):
    if backend not in kernels.available_backends():
        pytest.skip(f"the {backend} backend cannot run here")
    shutil.copytree(ROOT / "kernels", tmp_path / "op_by_op")
    target = tmp_path / "op_by_op/ops/relu" / file
    right = book.source(f"ops/relu/{file}", "relu_backward")
    before, comparison, after = right.rpartition("y <= 0")
    assert comparison, "relu_backward no longer has the comparison that this test changes"
    target.write_text(target.read_text().replace(right, f"{before}y < 0{after}", 1))

    # No output is compared here, so a stale listing cannot be what fails.
    client = NotebookClient(nbformat.read(RELU, 4), timeout=900, kernel_name="python3")
    with pytest.raises(CellExecutionError) as failure:
        client.execute(cwd=str(tmp_path), env=environment(tmp_path))
    assert failure.value.ename == "AssertionError"


def test_the_relu_chapter_passes_without_triton_and_says_what_it_left_out():
    result = nbval(RELU, WITHOUT_TRITON)
    assert result.returncode == 0, result.stdout
    assert "Left out: Triton is not installed" in result.stdout
