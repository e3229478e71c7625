"""Runs `engine check` on the published models' figures."""

import json
import os
import subprocess
import sys

COMPILING = {"TRITON_INTERPRET": "0"}
CARDS = {"cdna2": "MI210", "cdna3": "MI300X", "cdna4": "MI355X", "rdna2": "V620", "rdna3": "W7900", "rdna4": "R9700"}


def run(*command, env=None):
    command = [sys.executable, "-P", *map(str, command)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | COMPILING | (env or {}), check=False
    )


def model_folder(parent, config):
    (folder := parent / "model").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(folder, card, *flags, env=None):
    done = run("-m", "engine", "check", folder, "--gpu", card, "--json", *flags, env=env)
    assert done.stdout, done.stderr
    findings = json.loads(done.stdout)
    assert done.returncode == (0 if findings["ok"] else 1), done.stderr
    return findings


def assert_sound(findings, plugin):
    assert (findings["ok"], findings["plugin"], findings["fallbacks"]) == (True, plugin, [])
    assert findings["kernels"]
    assert [(each["name"], each["operation"]) for each in findings["kernels"] if each["scratch_bytes"]] == []
    assert max(each["lds_bytes"] for each in findings["kernels"]) <= (160 if plugin == "cdna4" else 64) * 1024


def assert_compiles(config, family, gpus, parent, env=None):
    """On that many of the family's cards, in stages of eight, with room for 32,768 tokens."""
    flags = ("-tp", min(gpus, 8), "-pp", max(gpus // 8, 1), "--max-model-len", 32768)
    findings = check(model_folder(parent, config), CARDS[family], *flags, env=env)
    assert findings["ok"], findings["problem"]
    assert_sound(findings, family)
    return findings


def instructions(findings, kernel):
    """For each build of that kernel, its matrix instructions."""
    found = [" ".join(each["matrix_instructions"]) for each in findings["kernels"] if each["name"] == kernel]
    assert found
    return found
