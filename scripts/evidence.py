"""Runs every model on every family, records the outcomes in docs/evidence.json, and writes the manual's tables.

A machine gives the levels that it can: interpreted without a GPU, run with one, compiled on either. What another
machine recorded for the other levels stays. The files of `engine report` fill the column "Run on AMD".
"""

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
RECORD, PAGE = ROOT / "docs" / "evidence.json", ROOT / "docs" / "evidence.md"
LEVELS = ("interpreted", "compiled", "run on Hopper", "run on AMD")
KIT = "The kit"
_DENSE = ("linear, norm", "linear, long rows and", "linear, logits", "reduce", "sampling")
_EXPERTS = ("experts, grouped routing", "experts, a gated shared one")
_FP8 = ("linear, block FP8", "linear, channel FP8", "linear, long rows of FP8", "experts, block FP8")
# How the names of the kit's cases begin, for each model's operations and weight format.
MODEL_CASES = {
    "Qwen3-8B": (*_DENSE, "attention"),
    "Qwen3-Next-80B-A3B": (*_DENSE, *_EXPERTS, "attention", "delta rule"),
    "Mistral Small 4": (*_DENSE, *_EXPERTS, *_FP8, "latent attention"),
    "DeepSeek-R1": (*_DENSE, *_EXPERTS, *_FP8, "latent attention"),
    "Kimi K2.7": (*_DENSE, *_EXPERTS, "experts, int4", "latent attention"),
}
Record = dict[str, dict[str, dict[str, str]]]


def add_outcomes(record: Record, report: Path) -> None:
    for case in ElementTree.parse(report).iter("testcase"):
        found = case.find("properties/property[@name='evidence']")
        if found is not None and case.find("skipped") is None:
            model, family, level, where = ast.literal_eval(found.attrib["value"])
            passed = case.find("failure") is None and case.find("error") is None
            record.setdefault(model, {}).setdefault(family, {})[level] = (where or "yes") if passed else "**failed**"


def add_card(record: Record, path: Path) -> None:
    """Adds what the kit showed in one file of `engine report`."""
    try:
        report = json.loads(path.read_bytes())
        card, family, rows = report["device"], report["plugin"], report["kit"]["rows"]
        whole = report["version"] == 1 and report["complete"] and not report["quick"]
        results = {row["case"]: row["result"] for row in rows if row["level"] == "run"}
    except (OSError, ValueError, KeyError, TypeError):
        whole, results = False, {}
    if not (whole and results):
        sys.exit(f"{path} is no file of `engine report` in which the whole kit ran on a GPU.")
    on_amd = card["arch"].startswith("gfx")
    name = re.sub(r"[^\w ./-]", "", card["name"]).strip() or re.sub(r"\W", "", card["arch"])
    for model, prefixes in ({KIT: ("",)} | (MODEL_CASES if on_amd else {})).items():
        own = {result for case, result in results.items() if case.startswith(prefixes)}
        if "failed" in own:
            entry = f"{name} (**failed**)"
        elif own == {"passed"}:
            entry = name if model == KIT else f"{name} (kernels)"
        else:
            continue
        levels = record.setdefault(model, {}).setdefault(family, {})
        level = "run on AMD" if on_amd else "run on Hopper"
        entries = {each.partition(" (")[0]: each for each in levels.get(level, "").split(", ") if each}
        if entries.get(name) != name or "failed" in own:  # a whole model's run on that card says more
            entries[name] = entry
        levels[level] = ", ".join(sorted(entries.values()))


def table(record: Record) -> str:
    rows = []
    for model in sorted(record.keys() & {*MODEL_CASES, KIT}):
        for index, (family, levels) in enumerate(sorted(record[model].items())):
            rows.append(["" if index else model, family, *(levels.get(level, "no") for level in LEVELS)])
    return markdown(["Model", "Family", *(level[0].upper() + level[1:] for level in LEVELS)], rows)


def compiled_table(record: Record) -> str:
    """The further models, which have only that level."""
    families = sorted({family for each in record.values() for family in each})
    rows = [
        [model, *(record[model].get(family, {}).get("compiled", "no") for family in families)]
        for model in sorted(record.keys() - {*MODEL_CASES, KIT}, key=str.casefold)
    ]
    return markdown(["Compiled for", *families], rows)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reports", nargs="*", type=Path, help="Take pytest's JUnit files or `engine report`'s .json, and run nothing."
    )
    parser.add_argument("--verify", action="store_true", help="Only say whether the table matches the record.")
    arguments = parser.parse_args()
    record: Record = json.loads(RECORD.read_text())
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.verify and not arguments.reports:
            # The kit's runs on a GPU are among the default tests.
            for index, selection in enumerate((["-m", "matrix"], ["tests/kernels/test_kit.py"])):
                arguments.reports.append(Path(folder, f"{index}.xml"))
                flags = [*selection, "-o", "junit_family=xunit1", f"--junitxml={arguments.reports[-1]}"]
                status |= subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=ROOT, check=False).returncode
        for report in arguments.reports:
            (add_card if report.suffix == ".json" else add_outcomes)(record, report)
    page = re.sub(r"(?m)^\| Model \|.*\n(\|.*\n)*", lambda _: table(record), PAGE.read_text())
    page = re.sub(r"(?m)^\| Compiled for \|.*\n(\|.*\n)*", lambda _: compiled_table(record), page)
    if arguments.verify:
        sys.exit(None if page == PAGE.read_text() else f"{PAGE} is out of date. Run: make evidence")
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True, ensure_ascii=False) + "\n")
    PAGE.write_text(page)
    sys.exit(status)


if __name__ == "__main__":
    main()
