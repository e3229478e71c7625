"""The decode loops hold the instructions that they were written for, and no more than the card can issue."""

import json
import re
from pathlib import Path

import pytest
import triton

from support.checking import run

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "kernels.md").read_text()
MATRIX = {
    "cdna2": {"16-bit": "v_mfma_f32_16x16x16bf16_1k", "FP8": "v_mfma_f32_16x16x16bf16_1k"},
    "cdna3": {"16-bit": "v_mfma_f32_16x16x16_bf16", "FP8": "v_mfma_f32_16x16x32_fp8_fp8"},
    "cdna4": {"16-bit": "v_mfma_f32_16x16x32_bf16", "FP8": "_f8f6f4", "MXFP4": "v_mfma_scale_f32_16x16x128_f8f6f4"},
    "rdna2": {"16-bit": "v_dot2c_f32_f16"},
}


def documented(card):
    """Each loop's figure in the manual. Bold ones are over the budget."""
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")]
        for line in re.search(r"\| Loop .*?\n\n", MANUAL, re.S)[0].split("\n")[:-2]
    )
    return {row[1]: row[header.index(card)] for row in rows}


@pytest.mark.parametrize("name", MATRIX)
def test_decode_loops(name):
    done = run(ROOT / "scripts" / "instruction_budget.py", name, "--json")
    assert done.returncode == 0, done.stderr
    (card,) = json.loads(done.stdout)
    manual = documented(card["card"])
    for title, loop in card["loops"].items():
        assert loop["scratch_bytes"] == 0, title
        assert loop["per_byte"] <= card["budget"] or manual[title].startswith("**"), (title, loop["per_byte"])
        if f"from Triton {triton.__version__}," in MANUAL:  # another compiler gives other counts
            assert loop["per_byte"] == float(manual[title].strip("*")), title
        if "weights" in title:
            form, tokens = re.fullmatch(r"(\S+) weights, (\d+) tokens?", title).groups()
            assert loop["wide_load_share"] >= 1, title
            if name.startswith("cdna") and form == "int4" and tokens != "1":
                assert loop["per_byte"] <= 4.4, title
                assert loop["lds_bytes"] < 64 * 256 * 2, title  # a tile of unpacked weights
            wanted = MATRIX[name].get(form, MATRIX[name]["16-bit"]) if tokens == "16" else ""
            wanted = "v_dot2_f32_f16" if name == "rdna2" and tokens != "16" else wanted
            assert wanted in " ".join(loop["instructions"]), title
