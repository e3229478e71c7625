"""Draws docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"
PEERS = {"vLLM on the same machine": "#2a6f97", "vLLM on another H200": "#a9c6d8"}


def read_ratios() -> dict[str, tuple[str, str]]:
    table = DOCS.joinpath("performance.md").read_text().partition("| Model |")[2].partition("\n\n")[0]
    ratios, model = {}, ""
    for line in table.splitlines()[2:]:
        named, workload, _, _, same, _, other = (cell.strip(" *") for cell in line.split("|")[1:-1])
        model = named or model
        ratios[f"{model}: {workload}"] = same, other
    return ratios


def main() -> None:
    ratios = read_ratios()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "engine", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 0.45 * len(ratios) + 1), layout="constrained")
    for index, (label, colour) in enumerate(PEERS.items()):
        places = [row + 0.4 * index - 0.2 for row in range(len(ratios))]
        figures = [pair[index] for pair in ratios.values()]
        bars = axes.barh(places, list(map(float, figures)), 0.4, color=colour, label=label)
        axes.bar_label(bars, figures, padding=3, fontsize=9)
    axes.set_yticks(range(len(ratios)), list(ratios))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Tokens a second as a ratio to vLLM 0.26, on NVIDIA H200")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
