"""The README's recorded figure and table: `python -m op_by_op.book.headline FILE.svg`."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from ..bench.results import Row
from .speed import recorded
from .style import COLOURS, use_style

OPS = ("relu", "swiglu", "clamp", "huber_loss", "softmax", "layer_norm", "cross_entropy")
NAMES = {"ours": "Op by Op", "compile": "torch.compile", "eager": "eager PyTorch"}


def _rows() -> list[Row]:
    return [recorded(op, kind="forward_backward") for op in OPS]


def table() -> str:
    """Return the times as Markdown."""
    lines = [f"| Op | Floor | {' | '.join(NAMES.values())} |", "|---|--:|--:|--:|--:|"]
    for row in _rows():
        times = [row.floor, *(row.times[name] for name in NAMES)]
        lines.append(f"| `{row.op}` | {' | '.join(f'{time:,.0f}' for time in times)} |")
    return "\n".join(lines)


def draw(path: Path) -> None:
    use_style()
    rows = _rows()
    fig, ax = plt.subplots(figsize=(8.5, 2.7))
    for k, (name, label) in enumerate(NAMES.items()):
        places = [index + 0.27 * (k - 1) for index in range(len(OPS))]
        ratios = [row.over_floor(name) for row in rows]
        ax.bar(places, ratios, 0.25, color=COLOURS[name], label=label)
    ax.axhline(1, color=COLOURS["floor"], linestyle="--", linewidth=1.2)
    ax.set_xticks(range(len(OPS)), OPS)
    ax.set(ylabel="time over the floor", title="Forward plus backward on an H100. Lower is faster.")
    ax.grid(False, axis="x")
    ax.legend(ncols=3, loc="upper left")
    # Opaque, because the page around it may be dark.
    fig.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})
    plt.close(fig)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path)
    draw(parser.parse_args().figure)
    print(table())
