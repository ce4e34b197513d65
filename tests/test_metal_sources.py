"""The script that the macOS workflow runs, with a stand-in for `xcrun`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from metal_sources import KERNELS, OPTIONS

SCRIPT = Path(__file__).with_name("metal_sources.py")
XCRUN = """#!/bin/sh
echo "$@" >> "$0.log"
case "$*" in *rejected.metal*) echo "error: no such type" >&2; exit 1;; esac
"""


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "xcrun").write_text(XCRUN)
    (tmp_path / "xcrun").chmod(0o755)
    text = "".join(path.read_text() for path in KERNELS.rglob("*.metal"))
    (tmp_path / "all.metal").write_text(text)
    return tmp_path


def run(folder, *versions):
    # -I -S leaves out every installed package, so the script cannot touch MPS.
    command = [sys.executable, "-I", "-S", SCRIPT, folder, *versions]
    environment = {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_each_version_is_compiled_without_fast_maths(sources):
    assert run(sources, *OPTIONS).returncode == 0
    calls = sorted((sources / "xcrun.log").read_text().splitlines())
    safe = "-fmetal-math-mode=safe -fmetal-math-fp32-functions=precise"
    assert [call.partition(" -c ")[0] for call in calls] == [
        "metal -std=metal3.1 -fno-fast-math",
        f"metal -std=metal3.2 {safe}",
        f"metal -std=metal4.0 {safe}",
    ]


def test_a_rejected_source_fails_the_run_and_the_rest_are_still_compiled(sources):
    shutil.copy(sources / "all.metal", sources / "a_rejected.metal")
    result = run(sources, "3.2")
    assert result.returncode == 1
    assert "no such type" in result.stdout and "1 of 2" in result.stdout


def test_a_metal_file_that_nothing_compiled_fails_the_run(sources):
    ladder = (KERNELS / "ops/softmax/ladder.metal").read_text()
    (sources / "all.metal").write_text((sources / "all.metal").read_text().replace(ladder, ""))
    result = run(sources, "3.1")
    assert result.returncode == 1
    assert re.findall("No source holds (.*).", result.stdout) == [
        "kernels/ops/softmax/ladder.metal"
    ]


def test_the_workflow_asks_for_every_version():
    workflow = (KERNELS.parent / ".github/workflows/book.yml").read_text()
    assert " ".join(re.findall(r'versions: "(.*)"', workflow)).split() == list(OPTIONS)
