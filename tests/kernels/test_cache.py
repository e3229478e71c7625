"""Triton's cache of compiled kernels, on a bad day."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from engine.platform.placement import find_card
from engine.platform.registry import Registry
from engine_kernels import cache
from support.checking import COMPILING, assert_sound, check, model_folder, run
from support.published import QWEN3_8B

FLAGS = ("--max-num-batched-tokens", "1")


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
def test_after_a_killed_compile_two_more_start_and_a_read_only_cache_is_still_read(tmp_path, monkeypatch):
    folder, kernels = model_folder(tmp_path, QWEN3_8B | {"num_hidden_layers": 1}), tmp_path / "cache"
    env = {"TRITON_CACHE_DIR": str(kernels)}
    command = [sys.executable, "-m", "engine", "check", folder, "--gpu", "mi210", *FLAGS]

    def start():
        return subprocess.Popen(command, env=os.environ | COMPILING | env, stdout=subprocess.DEVNULL)

    killed = start()
    while killed.poll() is None and len(list(kernels.glob("*/*.ttgir"))) < 3:
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -9
    assert [process.wait() for process in [start(), start()]] == [0, 0]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(kernels))
    with mock.patch.object(tempfile, "TemporaryFile", side_effect=PermissionError(13, "Permission denied")):
        assert "cannot be written (Permission denied)" in cache.ensure_writable(kernels)  # root could write anywhere
    fallback = Path(os.environ["TRITON_CACHE_DIR"])
    assert fallback != kernels
    assert_sound(check(folder, "mi210", *FLAGS), "cdna2")
    assert not list(fallback.glob("*/*.hsaco"))


KEYS = """
import json, sys
from engine_kernels.compiler import prepare_constants
from engine_kernels.attention import triton_kernels as attention
from engine_kernels.gemm import triton_kernels as gemm
from engine_kernels.mla import triton_attention as mla
from engine_kernels.moe import triton_kernels as moe
from engine_kernels.moe import triton_routing as routing

kernels = [gemm.matvec, routing.route, gemm.matmul, moe.grouped, attention.decode, mla.decode_latent]
keys = {}
for kernel in kernels[:: int(sys.argv[1])]:
    prepare_constants(kernel, (), {})
    keys[kernel.__name__] = kernel.cache_key
print(json.dumps(keys))
"""


def test_a_kernels_key_does_not_depend_on_what_was_launched_before():
    runs = [run("-c", KEYS, step) for step in (1, -1)]
    assert [each.stderr for each in runs if each.returncode] == []
    forwards, backwards = (json.loads(each.stdout) for each in runs)
    assert len(forwards) == 6
    assert forwards == backwards


def test_a_cache_that_cannot_be_made_gets_a_fallback(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "unset again afterwards")
    assert "Set TRITON_CACHE_DIR" in cache.ensure_writable(Path(os.devnull) / "cache")
    assert os.access(os.environ["TRITON_CACHE_DIR"], os.W_OK)


def test_triton_3_9_is_refused_for_rdna2_alone(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("triton.__version__", "3.9.0")
    problems = [
        family.toolchain.problem(card)
        for family, card in (find_card(Registry.load(), name) for name in ("v620", "mi210"))
    ]
    assert problems == ["Triton 3.9.0 does not support gfx1030. Install PyTorch 2.13.0, which brings 3.7.", None]
