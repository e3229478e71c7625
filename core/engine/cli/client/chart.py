"""The curves of `engine bench serve`, drawn to a file."""

import math
from collections.abc import Sequence
from pathlib import Path

from engine.cli.client.load import Level
from engine.utils.errors import EngineError


def check_chart(path: Path) -> None:
    """Fails if the chart could not be drawn. It runs first, so that a long benchmark is not wasted."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise EngineError('--plot needs matplotlib. In a checkout of engine, run: pip install ".[charts]".') from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise EngineError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file in a folder that exists.")


def draw_chart(levels: Sequence[Level], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    levels = sorted(levels, key=lambda level: level.concurrency)
    streams = [level.concurrency for level in levels]
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    throughput, first, between = panels = figure.subplots(1, 3)
    throughput.plot(streams, [level.output_tokens_per_second for level in levels], "o-")
    throughput.set(title="Throughput", ylabel="output tokens/s")
    for panel, name, spreads in (
        (first, "Time to first token", [level.time_to_first_token_ms for level in levels]),
        (between, "Inter-token latency", [level.inter_token_latency_ms for level in levels]),
    ):
        panel.plot(streams, [each.p50 if each else math.nan for each in spreads], "o-", label="median")
        panel.plot(streams, [each.p99 if each else math.nan for each in spreads], "^--", label="99th percentile")
        panel.set(title=name, ylabel="ms")
        panel.legend(frameon=False)
    for panel in panels:
        panel.set_xscale("log", base=2)
        panel.set_xticks(streams, map(str, streams))
        panel.minorticks_off()
        panel.set(xlabel="concurrent requests", ylim=(0, 1.05 * panel.get_ylim()[1]))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise EngineError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
