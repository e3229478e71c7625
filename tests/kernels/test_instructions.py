"""From the assembly: the decode loops hold the instructions that they were written for, and keep to their limits."""

import functools
import json
import re
import runpy
from pathlib import Path

import pytest
import triton

from support.checking import run
from support.matrix import in_ci
from support.plugins import AMD

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "instruction_budget.py"
MANUAL = (ROOT / "docs" / "kernels.md").read_text()
CDNA = ["cdna2", "cdna3", "cdna4"]
IN_CI = in_ci(AMD, "cdna3", "rdna2")
MATRIX = {
    "cdna2": {"16-bit": "v_mfma_f32_16x16x16bf16_1k"},
    "cdna3": {"16-bit": "v_mfma_f32_16x16x16_bf16", "FP8": "v_mfma_f32_16x16x32_fp8_fp8"},
    "cdna4": {"16-bit": "v_mfma_f32_16x16x32_bf16", "FP8": "_f8f6f4", "MXFP4": "v_mfma_scale_f32_16x16x128_f8f6f4"},
    "rdna2": {"16-bit": "v_dot2c_f32_f16"},
    "rdna3": {"16-bit": "v_wmma_f32_16x16x16_bf16"},
    "rdna4": {"16-bit": "v_wmma_f32_16x16x16_bf16", "FP8": "v_wmma_f32_16x16x16_fp8_fp8"},
}


@functools.cache
def measured(name):
    if triton.__version__.startswith("3.6."):
        pytest.skip("the limits hold from Triton 3.7 on")
    done = run(SCRIPT, name, "--json")
    assert done.returncode == 0, done.stderr
    (card,) = json.loads(done.stdout)
    return card


def loops(name, pattern):
    found = {title: loop for title, loop in measured(name)["loops"].items() if re.search(pattern, title)}
    assert found
    return found.items()


@pytest.mark.parametrize("name", IN_CI)
def test_loops_stay_within_the_cards_budget(name):
    for title, loop in loops(name, ""):
        assert loop["scratch_bytes"] == 0, title
        assert loop["per_byte"] <= measured(name)["budget"], title
        assert loop["waves"] >= 2, title


@pytest.mark.parametrize("name", IN_CI)
def test_gemms_use_wide_loads_and_the_chips_own_instructions(name):
    for title, loop in loops(name, "weights"):
        form, tokens = re.fullmatch(r"(\S+) weights, (\d+) tokens?", title).groups()
        assert loop["wide_load_share"] >= 1, title
        if tokens == "16":
            assert MATRIX[name].get(form, MATRIX[name]["16-bit"]) in " ".join(loop["instructions"]), title
        elif name == "rdna2":
            assert "v_dot2_f32_f16" in loop["instructions"], title


@pytest.mark.parametrize("name", in_ci(CDNA, "cdna3"))
def test_int4_stays_packed_in_lds_and_takes_at_most_4_4_instructions_a_byte(name):
    for title, loop in loops(name, "int4"):
        assert loop["per_byte"] <= 4.4, title
        assert loop["lds_bytes"] <= 64 * 256 // 2, title


@pytest.mark.parametrize("name", in_ci(["cdna2", "cdna3"], "cdna3"))
def test_fp8_weights_stay_packed_in_lds_on_cdna2_and_bypass_it_on_cdna3(name):
    tile_bytes = 64 * 128
    for title, loop in loops(name, r"FP8 weights, \d+ tokens"):
        assert loop["lds_bytes"] <= (tile_bytes if name == "cdna2" else tile_bytes // 2), title


@pytest.mark.parametrize(
    ("name", "pattern"),
    in_ci(
        [*((name, "Latent") for name in (*CDNA, "rdna2")), ("cdna4", "Attention")],
        ("cdna3", "Latent"),
        ("rdna2", "Latent"),
    ),
)
def test_a_pipelined_loop_waits_for_memory_once_a_pass(name, pattern):
    for title, loop in loops(name, pattern):
        assert loop["round_trips"] == 1, title


@pytest.mark.skipif(f"from Triton {triton.__version__}," not in MANUAL, reason="another compiler gives other counts")
@pytest.mark.parametrize("name", IN_CI)
def test_the_manual_has_todays_figures(name):
    card = measured(name)
    script = runpy.run_path(str(SCRIPT))
    for rows, table in zip(script["tables"]([card]), re.findall(r"\| Loop .*?\n\n", MANUAL, re.S), strict=True):
        documented = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().split("\n")]
        column = documented[0].index(card["card"])
        assert [[row[0], row[column]] for row in documented] == rows


@pytest.mark.parametrize(
    ("body", "in_flight", "trips"),
    [
        ("global_load_dwordx4 | buffer_load_dword | s_waitcnt vmcnt(0)", 20, 1),
        ("buffer_load_ushort | s_waitcnt vmcnt(0) lgkmcnt(0) | global_load_dwordx2 | s_waitcnt vmcnt(0)", 8, 2),
        ("global_load_b128 | s_waitcnt vmcnt(1) | s_waitcnt lgkmcnt(0)", 32, 0.5),
        ("global_load_u8 | s_wait_loadcnt 0x0 | buffer_load_b64 | s_wait_loadcnt_dscnt 0x1", 8, 2),
        ("buffer_load_b32 | s_wait_loadcnt_dscnt 0x100", 8, 0.5),
    ],
)
def test_loads_are_followed_through_their_waits(body, in_flight, trips):
    assert runpy.run_path(str(SCRIPT))["follow_loads"](body.split(" | ")) == (in_flight, trips)


def test_only_the_branch_that_rescales_is_left_out_of_a_loop():
    def kept(*skipped):
        lines = [".LBB0_1:", " v_exp_f32", " s_cbranch_execz .LBB0_2", *skipped, ".LBB0_2:", " s_branch .LBB0_1"]
        return len(runpy.run_path(str(SCRIPT))["longest_loop"]("\n".join(lines))) - 4

    assert [kept(" v_exp_f32", " v_mul_f32"), kept(" v_mul_f32"), kept(" v_exp_f32", " v_mfma_f32")] == [0, 1, 2]
