"""Draws docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIN, LOSS = "#2a6f97", "#c1554b"


def read_table() -> tuple[list[str], dict[str, list[float]]]:
    """The workloads, and each model's ratios to vLLM."""
    table = DOCS.joinpath("performance.md").read_text().partition("| Model")[2].partition("\n\n")[0]
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    models = [row[0] for row in rows if row[0]]
    ratios = [list(map(float, row[2:])) for row in rows if row[1] == "ratio"]
    return header[1:], dict(zip(models, ratios, strict=True))


def main() -> None:
    workloads, models = read_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "engine", "font.size": 9})
    figure = plt.figure(figsize=(1.8 * len(models) + 2, 3), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (model, ratios) in zip(panels, models.items(), strict=True):
        bars = axes.barh(workloads, ratios, color=[WIN if ratio >= 1 else LOSS for ratio in ratios])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.25)
        axes.set_title(model)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Ratio to vLLM 0.26, on an NVIDIA H200")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
