"""Makes a virtual environment with this checkout in it, on a PyTorch that suits the machine.

A PyTorch that is already installed is never changed. The environment borrows it if it suits, and otherwise
gets one of its own. Needs only the standard library.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
KFD_NODES = Path("/sys/devices/virtual/kfd/kfd/topology/nodes")
TORCH, ROCM, OLDEST_TORCH = "torch==2.13.0", "rocm7.2", (2, 11)
TRITON = "triton==3.7.1"  # as in that ROCm build, so that the tests compile what users will run
OLDEST_TRITON = (3, 6)
TRITON_DROPS = {100300: (3, 9)}  # by the driver's gfx_target_version: the first Triton without that chip, here gfx1030
_PROBE = """
import importlib, importlib.util, json, torch
triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
print(json.dumps([torch.__version__, bool(torch.version.hip), torch.__file__, triton]))
"""


def release(version: str) -> "tuple[int, ...]":
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


class Torch(NamedTuple):
    version: str
    rocm: bool
    file: str
    triton: "str | None"

    def lacks(self, chips: "set[int]") -> "str | None":
        """What a machine with these AMD chips needs, if this is not it."""
        if release(self.version) < OLDEST_TORCH or (chips and not self.rocm):
            return "a ROCm build of 2.11 or later" if chips else "2.11 or later"
        if chips and release(self.triton or "") < OLDEST_TRITON:
            return "one with Triton 3.6 or later"
        for chip in chips & TRITON_DROPS.keys():
            if release(self.triton or "") >= TRITON_DROPS[chip]:
                return f"one with an older Triton than {self.triton}, which does not support its card"
        return None


def amd_chips() -> "set[int]":
    """The gfx_target_version of each AMD GPU."""
    chips = set()
    for path in KFD_NODES.glob("*/properties"):
        try:
            properties = path.read_text()
        except OSError:
            continue  # a container may list cards that it was not given
        if re.search(r"^simd_count [1-9]", properties, re.MULTILINE):
            version = re.search(r"^gfx_target_version (\d+)", properties, re.MULTILINE)
            chips.add(int(version[1]) if version else 0)
    return chips


def ask(python: str, code: str) -> str:
    """What the code prints, or nothing if it fails."""
    done = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout.strip().splitlines()[-1]


def find_torch(python: str) -> "Torch | None":
    answer = ask(python, _PROBE)
    return Torch(*json.loads(answer)) if answer else None


def run(*command: str) -> None:
    print("+", *command, flush=True)
    if subprocess.run(command, check=False).returncode:
        sys.exit("Set-up stopped, because the command above failed.")


def provide_torch(python: str) -> None:
    chips = amd_chips()
    if present := find_torch(python):
        if wanted := present.lacks(chips):
            sys.exit(
                f"{python} has PyTorch {present.version}, and this machine needs {wanted}. It was left as it is. "
                "Make another environment: make serve VENV=.venv-engine"
            )
    elif (users := find_torch(sys.executable)) and not users.lacks(chips):
        packages = ask(python, "import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(packages, "borrowed-torch.pth").write_text(f"{Path(users.file).parent.parent}\n")
    elif chips:
        run(python, "-m", "pip", "install", "uv")  # it knows where the ROCm builds are
        run(python, "-m", "uv", "pip", "install", "--python", python, TORCH, "--torch-backend", ROCM)
    else:
        run(python, "-m", "pip", "install", TORCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dev", action="store_true", help="Add what the tests and linters need.")
    arguments = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (this script runs before anything is installed)
        sys.exit("engine needs Python 3.11 or later. Name one: make serve PYTHON=python3.12")
    python = str(arguments.folder.resolve() / "bin" / "python")
    if not Path(python).exists() or not ask(python, "import pip; print(1)"):
        run(sys.executable, "-m", "venv", str(arguments.folder))
    provide_torch(python)
    # A GPU build of PyTorch has its own Triton, which this would overwrite.
    if arguments.dev and not ask(python, "import triton; print(1)"):
        run(python, "-m", "pip", "install", TRITON)
    extras = "[dev]" if arguments.dev else ""
    plugins = sorted(str(path.parent) for path in ROOT.glob("plugins/*/pyproject.toml"))
    run(python, "-m", "pip", "install", *(f"--editable={path}" for path in (f"{ROOT}{extras}", *plugins)))
    if arguments.dev:
        # Their dependencies are large, and would replace PyTorch and transformers.
        run(python, "-m", "pip", "install", "--no-deps", "-r", str(ROOT / "tests" / "packers.txt"))


if __name__ == "__main__":
    main()
