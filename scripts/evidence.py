"""Runs every model on every family, records the outcomes in docs/evidence.json, and writes the manual's table.

A machine gives the levels that it can: interpreted without a GPU, run with one, compiled on either. What another
machine recorded for the other levels stays.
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
Record = dict[str, dict[str, dict[str, str]]]


def add_outcomes(record: Record, report: Path) -> None:
    for case in ElementTree.parse(report).iter("testcase"):
        found = case.find("properties/property[@name='evidence']")
        if found is not None and case.find("skipped") is None:
            model, family, level, where = ast.literal_eval(found.attrib["value"])
            passed = case.find("failure") is None and case.find("error") is None
            record.setdefault(model, {}).setdefault(family, {})[level] = (where or "yes") if passed else "**failed**"


def table(record: Record) -> str:
    rows = [["Model", "Family", *(level[0].upper() + level[1:] for level in LEVELS)], ["---"] * (2 + len(LEVELS))]
    for model, families in sorted(record.items()):
        for index, (family, levels) in enumerate(sorted(families.items())):
            rows.append(["" if index else model, family, *(levels.get(level, "no") for level in LEVELS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path, help="Take these JUnit files of pytest's, and run nothing.")
    parser.add_argument("--verify", action="store_true", help="Only say whether the table matches the record.")
    arguments = parser.parse_args()
    record: Record = json.loads(RECORD.read_text())
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.verify and not arguments.reports:
            arguments.reports = [Path(folder, "report.xml")]
            flags = ["-m", "matrix", "-o", "junit_family=xunit1", f"--junitxml={arguments.reports[0]}"]
            status = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=ROOT, check=False).returncode
        for report in arguments.reports:
            add_outcomes(record, report)
    page = re.sub(r"(?m)^\| Model \|.*\n(\|.*\n)*", lambda _: table(record), PAGE.read_text())
    if arguments.verify:
        sys.exit(None if page == PAGE.read_text() else f"{PAGE} is out of date. Run: make evidence")
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True, ensure_ascii=False) + "\n")
    PAGE.write_text(page)
    sys.exit(status)


if __name__ == "__main__":
    main()
