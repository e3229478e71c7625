"""Draws docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"


def read_ratios() -> dict[str, float]:
    table = DOCS.joinpath("performance.md").read_text().partition("| Model |")[2].partition("\n\n")[0]
    ratios, model = {}, ""
    for line in table.splitlines()[2:]:
        named, workload, _, _, ratio = (cell.strip(" *") for cell in line.split("|")[1:6])
        model = named or model
        ratios[f"{model}: {workload}"] = float(ratio)
    return ratios


def main() -> None:
    ratios = read_ratios()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "engine", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 0.33 * len(ratios) + 1), layout="constrained")
    colours = ["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%g", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Tokens a second as a ratio to vLLM 0.26, on NVIDIA H200")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
