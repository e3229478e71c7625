"""Each way of installing, into an environment that borrows every dependency but nothing of ours."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support.matrix import in_ci
from support.servers import serve

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[2]


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for name in ("core", "models", "plugins"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", "Makefile"):
        shutil.copy(ROOT / name, copy)
    return copy


def from_folder(checkout, family):
    return [f".[{family}]"]


def from_git(checkout, family):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=checkout)
    return [f"engine[{family}] @ git+file://localhost{checkout}"]


def from_wheels(checkout, family):
    made = ["-o", f"{sys.prefix}/.ready-dev", f"VENV={sys.prefix}"]
    run("make", "wheels", *made, "ARGS=--no-isolation", cwd=checkout)
    wheels = [next(checkout.glob(f"dist/engine{part}-*.whl")) for part in ("", "_kernels", f"_{family}")]
    for wheel in map(zipfile.ZipFile, wheels):
        (metadata,) = (name for name in wheel.namelist() if name.endswith("METADATA"))
        assert str(checkout).encode() not in wheel.read(metadata)
        assert b"Apache License" in wheel.read(metadata.replace("METADATA", "licenses/LICENSE"))
    return wheels


# CI's own set-up installs from the folder.
PACKAGED = [(from_git, "rdna2"), (from_wheels, "cdna2")]


@pytest.mark.parametrize(("form", "family"), in_ci([(from_folder, "cdna3"), *PACKAGED], PACKAGED[1]))
def test_only_the_family_asked_for_works_outside_the_checkout(checkout, tmp_path, tiny, form, family):
    environment, borrowed = tmp_path / "venv", tmp_path / "borrowed"
    venv.create(environment)
    borrowed.mkdir()
    for folder in (Path(path) for path in sys.path if path.endswith(("site-packages", "dist-packages"))):
        for entry in folder.glob("*"):
            if "engine" not in entry.name and not (borrowed / entry.name).exists():
                (borrowed / entry.name).symlink_to(entry)
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))

    pip = [environment / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, *form(checkout, family), cwd=checkout)
    shutil.rmtree(checkout)
    engine = environment / "bin/engine"
    listed = json.loads(run(engine, "plugins", "--json", cwd=tmp_path))
    bundled = ("reference", "models", "drafters", "quantization")
    assert {row["name"]: row["skipped"] for row in listed} == dict.fromkeys((*bundled, family))
    with serve(tiny, "--device", "cpu", "--skip-tokenizer-init", engine=[engine]) as server:
        assert len(server.greedy([[1, 2]], 3)[0][1]) == 3
