"""Shows the recorded benchmark, with the reader's own GPU beside it where there is one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from html import escape
from itertools import compress
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from ..bench import micro, results, timing
from ..bench.cases import Case, all_cases
from ..bench.results import Key, Results, Row
from ..bench.runner import IMPLEMENTATIONS, VARIANTS, Runner
from ..ops.bench_types import Peer
from ..runtime.choice import device
from .figures import captioned
from .interactive import Select, interactive
from .labels import IMPLEMENTATIONS as _NAMES
from .labels import chapter_link, row_labels
from .page import box, emit, inline
from .style import COLOURS, INK

_PASSES = ("forward", "backward", "forward_backward")
_NO_BACKWARD = "no backward kernel"
_COLOURS = {
    **COLOURS,
    **dict.fromkeys(("atomic", "textbook"), COLOURS["wrong"]),
    **dict.fromkeys(("ours+swiglu", "ours+compile"), COLOURS["metal"]),
    "ours+all": COLOURS["flaggems"],
    "fused": COLOURS["flash"],
}
HOW = "`python -m op_by_op bench` measures this on a GPU."
_CSS = """
.obo-bars {display: grid; grid-template-columns: 7.5em 1fr 9.5em; gap: .2em .6em;
  align-items: center; margin: .3em 0 1em; font-size: .9em; font-variant-numeric: tabular-nums}
.obo-bars i {display: block; height: .9em}
.obo-bars small {grid-column: span 2}
@media (max-width: 500px) {.obo-bars {grid-template-columns: 7em 1fr 8.5em; font-size: .8em}}
"""


def recording() -> Results:
    """Return the results that ship with the book."""
    return results.load(results.RECORDED)


def provenance() -> str:
    """Say where the results were recorded, and when the file was last added to."""
    saved = recording()
    versions = f"PyTorch {saved.versions.get('torch', '')}"
    if "triton" in saved.versions:
        versions += f" and Triton {saved.versions['triton']}"
    return f"Recorded on {saved.hardware} with {versions}, {saved.date}."


def recorded_rows(
    op: str | None = None,
    case: str | None = None,
    dtype: str | None = None,
    kind: str | None = None,
) -> list[Row]:
    """Return the recorded rows that match every name given, in the benchmark's order."""
    wanted = (op, case, dtype, kind)
    keys = [
        known.key
        for known in all_cases()
        if all(name in (None, part) for name, part in zip(wanted, known.key, strict=True))
    ]
    if not keys:
        raise ValueError(f"no row matches {wanted}: `python -m op_by_op bench --list` shows them")
    rows = recording().rows
    return [rows[key] for key in keys if key in rows]


def recorded(op: str, case: str = "dense", dtype: str = "bfloat16", kind: str = "forward") -> Row:
    """Return one recorded row: its `times` and `floor` in microseconds, `bytes` and `timings`."""
    if rows := recorded_rows(op, case, dtype, kind):
        return rows[0]
    raise LookupError(f"{op} {case} {dtype} {kind} has not been recorded")


def microbenchmark(name: str) -> list[Row]:
    """Return the recorded rows of one microbenchmark. Each row's `case` is its setting."""
    if rows := [row for row in results.load(micro.RECORDED).rows.values() if row.op == name]:
        return rows
    raise LookupError(f"no microbenchmark named {name!r} has been recorded")


def speed(
    *ops: str,
    cases: Sequence[str] = ("dense",),
    kinds: Sequence[str] = _PASSES,
    dtypes: Sequence[str] = ("bfloat16",),
    caption: str = "",
) -> None:
    """Plot each implementation's recorded time over the floor. `caption` states the point.

    On a GPU, ours and eager are also measured now. `kinds=["host"]` and `kinds=["step"]` have no
    floor, and show recorded times alone.
    """
    chosen = _choose(ops, cases, kinds, dtypes)
    saved = recording().rows
    rows = {c.key: _without_rungs(saved[c.key]) for c in chosen if c.key in saved}
    words = [caption, provenance() if rows else ""]
    if missing := [_title(case.key) for case in chosen if case.key not in rows]:
        words.append(f"Not recorded: {'; '.join(missing)}. {HOW}")
    mine = _measure([case for case in chosen if case.kind in _PASSES])
    if mine:
        here = results.hardware_name(device())
        words.append(f"Diamonds were measured just now on this {here}, against its own floor.")
    words += _missing_bars(list(rows.values()))
    for key, row in mine.items():
        if untimed := [_NAMES[name] for name in row.timings if name not in row.times]:
            words.append(f"No time here for {', '.join(untimed)} on {_title(key)}.")

    text = " ".join(filter(None, words))
    keys = [c.key for c in chosen if any(c.key in r and r[c.key].times for r in (rows, mine))]
    if keys:
        alt = f"Bars of the time that each implementation of {', '.join(ops)} takes."
        for key, row in rows.items():
            bars = ", ".join(f"{_NAMES[name]} {duration(time)}" for name, time in row.times.items())
            alt += f" {_title(key)}: {bars}."
        markup = captioned(_bars(keys, rows, mine), text, alt)
    else:
        markup = box(inline(text))
    # The stored text holds no figure and no hardware, so it is the same on every machine.
    emit(markup, f"[Figure: speed of {', '.join(ops)}]")


def benchmark_explorer() -> None:
    """Let the reader choose an op and a dtype among the recorded results."""
    rows = [_without_rungs(row) for row in recorded_rows() if row.kind in _PASSES]
    known = [case for case in all_cases() if case.kind in _PASSES]
    source = f"<small>{escape(provenance())}</small>"

    def draw(op: str, dtype: str) -> str:
        of_op = [row for row in rows if row.op == op]
        if found := [row for row in of_op if row.dtype == dtype]:
            return "\n".join([*map(_html_bars, found), source])
        others = " and ".join(dict.fromkeys(row.dtype for row in of_op))
        advice = f"For {op}, there is {others}." if others else HOW
        return box(inline(f"This was not recorded. {advice}"))

    controls = {
        "op": Select(list(dict.fromkeys(case.op for case in known)), start="relu"),
        "dtype": Select(list(dict.fromkeys(case.dtype for case in known))),
    }
    interactive(
        draw,
        controls,
        "Each implementation's time, and its multiple of the floor. Shorter is faster.",
        "Bars of time for the chosen op and dtype",
        css=_CSS,
    )


def _choose(
    ops: Sequence[str], cases: Sequence[str], kinds: Sequence[str], dtypes: Sequence[str]
) -> list[Case]:
    filters = [
        [names] if isinstance(names, str) else names for names in (ops, cases, dtypes, kinds)
    ]
    chosen = [
        case
        for case in all_cases()
        if all(part in names for part, names in zip(case.key, filters, strict=True))
    ]
    used = {part for case in chosen for part in case.key}
    unused = [name for names in filters for name in names if name not in (*used, *_PASSES)]
    if unused or not chosen:
        raise ValueError(f"no row for {unused}: `python -m op_by_op bench --list` shows the rows")
    if len({case.kind if case.kind in ("host", "step") else "" for case in chosen}) > 1:
        raise ValueError("host times and training steps have no floor: plot each on its own")
    return sorted(chosen, key=lambda c: (ops.index(c.op), list(filters[1]).index(c.case)))


def _without_rungs(row: Row) -> Row:
    return replace(row, timings={n: t for n, t in row.timings.items() if n in IMPLEMENTATIONS})


def _measure(cases: Sequence[Case]) -> dict[Key, Row]:
    timer = timing.timer_for(device())
    if timer is None or not cases:
        return {}
    runner, rows = Runner(timer), {}
    with timing.quiet(), timer.session():
        for case in cases:
            try:
                rows[case.key] = runner.run(case, ("ours", "eager"))
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                no_room = results.Timing(problem="failed: out of memory")
                rows[case.key] = Row(*case.key, [], timings={"ours": no_room, "eager": no_room})
    for row in rows.values():
        problem = row.timings["ours"].problem
        if problem and "out of memory" not in problem:
            raise AssertionError(str(row))
    return rows


def _title(key: Key) -> str:
    return ", ".join(row_labels(key))


def _tell_apart(keys: Sequence[Key]) -> tuple[str, list[str]]:
    """Return what all the rows share, and a name for each from what sets it apart."""
    parts = [row_labels(key) for key in keys]
    varies = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    shared = ", ".join(part for part, v in zip(parts[0], varies, strict=True) if not v)
    return shared, [", ".join(compress(labels, varies)) for labels in parts]


@cache
def _peers(op: str) -> list[Peer]:
    return [peer for case in all_cases() if case.op == op for peer in case.peers]


def _why_untimed(row: Row, name: str) -> str:
    """Say why `row` has no time for the implementation `name`."""
    if name in row.timings:
        return row.timings[name].problem or ""
    kinds = {kind for peer in _peers(row.op) if peer.library == name for kind in peer.kinds}
    if kinds and "backward" in row.kind and "forward_backward" not in kinds:
        return _NO_BACKWARD
    return "not timed"


def _absent(rows: Sequence[Row]) -> list[str]:
    """Return who lacks a time in one of these rows, but might be looked for in it."""
    # Our own baselines are missed only where they have a bar near by.
    expected = {peer.library for row in rows for peer in _peers(row.op)} & {"flaggems", "liger"}
    expected |= {name for row in rows for name in row.timings} - set(VARIANTS)
    return [n for n in IMPLEMENTATIONS if n in expected and any(n not in r.times for r in rows)]


def _missing_bars(rows: Sequence[Row]) -> list[str]:
    sentences = []
    for name in _absent(rows):
        reasons: dict[str, list[str]] = {}
        for row, label in zip(rows, _tell_apart([row.key for row in rows])[1], strict=True):
            if name not in row.times:
                reasons.setdefault(_why_untimed(row, name), []).append(f'"{label}"')
        for reason, labels in reasons.items():
            if reason == _NO_BACKWARD:
                ops = dict.fromkeys(r.op for r in rows if _why_untimed(r, name) == reason)
                rest = f": it has no backward kernel for {' or '.join(ops)}"
                sentences.append(f"Where backward runs, there is no bar for {_NAMES[name]}{rest}.")
            else:
                where = "" if len(labels) == len(rows) else f" under {' or '.join(labels)}"
                sentences.append(f"There is no bar for {_NAMES[name]}{where} ({reason}).")
    return sentences


def duration(microseconds: float) -> str:
    if microseconds >= 1e4:
        return f"{microseconds / 1e3:,.1f} ms"
    return f"{microseconds:,.{int(microseconds < 100)}f} µs"


def _bars(keys: Sequence[Key], rows: dict[Key, Row], mine: dict[Key, Row]) -> Figure:
    fig, ax = plt.subplots()
    unit, label = {"host": (1, "host time per call (µs)"), "step": (1e3, "step time (ms)")}.get(
        keys[0][3], (0, "time over the floor (1 is the roofline)")
    )
    y = 0.0
    shared, groups = _tell_apart(keys)
    legend: dict[str, Any] = {}
    for key, group in zip(keys, groups, strict=True):
        row, own = rows.get(key), mine.get(key)
        # A group's name stands above its bars, which leaves a phone's whole width to both.
        if group:
            ax.text(0, y, f" {group}", va="center", size=10, weight="bold")
            y += 1.1
        top = y
        for name in IMPLEMENTATIONS:
            ends = []
            if row and name in row.times:
                ends.append(row.times[name] / unit if unit else row.over_floor(name))
                legend[name] = ax.barh(y, ends[0], height=0.86, color=_COLOURS[name])
            if own and name in own.times:
                ends.append(own.over_floor(name))
                (mark,) = ax.plot(ends[-1], y, "D", color=_COLOURS[name], markeredgecolor=INK)
                legend.setdefault(name, mark)
            if ends:
                words = [duration(row.times[name])] if row and name in row.times else []
                words += [f"here {duration(own.times[name])}"] if own and name in own.times else []
                ax.text(max(ends), y, "  " + "; ".join(words), va="center", size=10)
                y += 1
        if not unit:
            ax.vlines(1, top - 0.6, y - 0.4, COLOURS["floor"], "--", linewidth=1.2)
        y += 0.5
    ax.set(title=shared, xlabel=label, yticks=[], ylim=(y - 0.7, -0.8))
    ax.set_xlim(0, ax.get_xlim()[1] * (1.7 if mine else 1.2))
    order = [name for name in IMPLEMENTATIONS if name in legend]
    labels = [_NAMES[name] for name in order]
    columns = len(order) if len(order) < 5 else 3
    handles = [legend[name] for name in order]
    fig.legend(handles, labels, loc="outside upper center", ncols=columns, handlelength=1.2)
    fig.set_size_inches(5.3, 1.3 + 0.19 * y)
    return fig


def _html_bars(row: Row) -> str:
    floor = row.floor or 1
    times = {"floor": floor} | {n: row.times[n] for n in IMPLEMENTATIONS if n in row.times}
    cells = [
        f"<span>{_NAMES[name]}</span>"
        f'<i style="width:{time / max(times.values()):.1%};background:{_COLOURS[name]}"></i>'
        f"<span>{duration(time)}, {time / floor:.2f}&times;</span>"
        for name, time in times.items()
    ]
    cells += [
        f"<span>{_NAMES[name]}</span><small>{escape(_why_untimed(row, name))}</small>"
        for name in _absent([row])
    ]
    shape = " &times; ".join(f"{size:,}" for size in row.shape)
    title = f"<b>{inline(chapter_link(row.op, _title(row.key)))}</b> <small>({shape})</small>"
    return f'<div>{title}<div class="obo-bars">{"".join(cells)}</div></div>'
