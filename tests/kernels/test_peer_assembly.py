"""The peer-to-peer all-reduce, compiled. Only its assembly shows whether its accesses get past an AMD GPU's caches."""

import json
import re

import pytest

from support.checking import run
from support.matrix import in_ci

COMPILE = """
import importlib, json, sys, torch
from engine.plugin import Norm, ReduceSpec, ReduceWeights
from engine_kernels.launcher import compile_only
from engine_kernels.reduce.peer import Inbox, PeerAllReduce

builds = compile_only(importlib.import_module(f"engine_{sys.argv[1]}").plugin.family.cards[0])
dtype, wide = (torch.float16, torch.float32) if sys.argv[1] == "rdna2" else (torch.bfloat16, torch.bfloat16)
spec = ReduceSpec(hidden_size=7168, ranks=8, dtype=dtype, residual_dtype=wide, norm=Norm(1e-6))
peer = PeerAllReduce(spec, Inbox.of(spec), 0, [0] * 8, torch.device("cpu"), 1)
rows = torch.empty(4, 7168, dtype=wide)
peer(rows, rows, ReduceWeights(norm=torch.empty(7168)), rows.to(dtype), two_shot=False, tokens=4)
print(json.dumps([builds[0].scratch_bytes, builds[0].assembly]))
"""
# A 128-bit poll that bypasses the caches, and a 128-bit push. Before CDNA3, only uncached memory writes through.
ACCESSES = {
    "cdna2": (r"global_load_dwordx4 .* glc", r"global_store_dwordx4 "),
    "cdna3": (r"global_load_dwordx4 .* sc0 sc1", r"global_store_dwordx4 .* sc0 sc1"),
    "cdna4": (r"global_load_dwordx4 .* sc0 sc1", r"global_store_dwordx4 .* sc0 sc1"),
    "rdna2": (r"global_load_dwordx4 .* glc dlc", r"global_store_dwordx4 "),
    "rdna3": (r"global_load_b128 .* glc dlc", r"global_store_b128 "),
    "rdna4": (r"global_load_b128 .* scope:SCOPE_SYS", r"global_store_b128 .* scope:SCOPE_SYS"),
    "hopper": (r"ld\.volatile\.global\S*\.v4", r"st\.global\.wt\.v4"),
}


@pytest.mark.parametrize("name", in_ci(ACCESSES, "cdna3", "rdna2"))
def test_polls_and_pushes_are_wide_and_bypass_the_caches(name):
    done = run("-c", COMPILE, name)
    assert done.returncode == 0, done.stderr
    scratch_bytes, assembly = json.loads(done.stdout)
    assert scratch_bytes == 0
    poll, push = ACCESSES[name]
    # Two places wait for eight rows and one place for one row, each with a first load and a loop.
    # A poll that lost its cache bits or its width would be missing from this count.
    lanes = 16 * (64 if name.startswith("cdna") else 32)
    assert len(re.findall(poll, assembly)) == 2 * (8 + 8 + 1) * 4096 // (4 * lanes)
    assert len(re.findall(push, assembly)) >= 16
