"""The README's recorded figure and tables: `python -m op_by_op.book.headline FILE.svg`."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from .speed import recorded
from .style import COLOURS, use_style

OPS = ("relu", "swiglu", "clamp", "huber_loss", "softmax", "layer_norm", "cross_entropy")
NAMES = {"ours": "Op by Op", "compile": "torch.compile", "eager": "eager PyTorch"}
STEPS = {"ours": "Op by Op", "compile": "torch.compile", "liger": "Liger", "eager": NAMES["eager"]}
MODELS = {"llama": "Llama 3.2 1B", "qwen": "Qwen3 1.7B"}


def _step(model: str) -> list[tuple[float, float]]:
    """Return each implementation's milliseconds and gigabytes."""
    row = recorded(model, "stock", kind="step")
    return [(row.times[n] / 1e3, (row.timings[n].peak_bytes or 0) / 1e9) for n in STEPS]


def step_table() -> str:
    """Return the training steps as Markdown."""
    lines = [f"| Model | {' | '.join(STEPS.values())} |", "|---|--:|--:|--:|--:|"]
    for model, label in MODELS.items():
        cells = " | ".join(f"{time:.1f} ms, {peak:.1f} GB" for time, peak in _step(model))
        lines.append(f"| {label} | {cells} |")
    return "\n".join(lines)


def op_table() -> str:
    """Return the ops' times as Markdown."""
    lines = [f"| Op | Floor | {' | '.join(NAMES.values())} |", "|---|--:|--:|--:|--:|"]
    for op in OPS:
        row = recorded(op, kind="forward_backward")
        times = [row.floor, *(row.times[name] for name in NAMES)]
        lines.append(f"| `{op}` | {' | '.join(f'{time:,.0f}' for time in times)} |")
    return "\n".join(lines)


def draw(path: Path) -> None:
    use_style()
    fig, axes = plt.subplots(1, 2, sharey=True, figsize=(8.5, 2.3))
    labels = "time (ms)", "peak memory (GB)"
    for ax, values, label in zip(axes, zip(*_step("llama"), strict=True), labels, strict=True):
        bars = ax.barh(list(STEPS.values()), values, color=[COLOURS[name] for name in STEPS])
        ax.bar_label(bars, fmt=" %.1f")
        ax.set(xlabel=label, xlim=(0, 1.15 * max(values)))
        ax.grid(False, axis="y")
    axes[0].invert_yaxis()
    fig.suptitle("One training step of a four-layer Llama on an H100. Less is better.", size=11)
    # Opaque, because the page around it may be dark.
    fig.savefig(path, facecolor="white", metadata={"Date": None, "Creator": None})
    plt.close(fig)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path)
    draw(parser.parse_args().figure)
    print(step_table(), op_table(), sep="\n\n")
