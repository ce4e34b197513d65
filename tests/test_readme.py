"""The README's example runs, and its figures are the recorded ones."""

import re
from pathlib import Path

from op_by_op.book import headline

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", README, re.S)
    names = {}
    exec(example, names)
    assert names["x"].grad.shape == (8, 64)


def test_the_tables_are_the_recorded_ones():
    assert headline.step_table() in README and headline.op_table() in README


def test_every_link_leads_to_a_file():
    targets = re.findall(r"\]\((?!https?:)([^)]+)\)", README)
    assert targets and [target for target in targets if not (ROOT / target).is_file()] == []
