"""Which PyTorch `make serve` ends up with. The installer's commands are recorded, not run."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
import triton

from engine.platform.registry import Registry

_spec = importlib.util.spec_from_file_location("setup_env", Path(__file__).parents[2] / "scripts/setup_env.py")
setup_env = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(setup_env)

CUDA, ROCM, OLD = (
    setup_env.Torch(version, "rocm" in version, "/theirs/torch/__init__.py", "3.6.0")
    for version in ("2.13.0+cu130", "2.11.0+rocm7.2", "2.9.1+rocm6.4")
)


@pytest.fixture
def provide(tmp_path, monkeypatch):
    def provide(*, amd, users=None, present=None, chip=90402):
        commands, link = [], tmp_path / "borrowed-torch.pth"
        (tmp_path / "0").mkdir()
        (tmp_path / "0/properties").write_text(f"simd_count {416 * amd}\ngfx_target_version {chip * amd}\n")
        monkeypatch.setattr(setup_env, "KFD_NODES", tmp_path)
        monkeypatch.setattr(setup_env, "find_torch", {sys.executable: users, "python": present}.get)
        monkeypatch.setattr(setup_env, "ask", lambda *_: str(tmp_path))
        monkeypatch.setattr(setup_env, "run", lambda *command: commands.append(" ".join(command)))
        setup_env.provide_torch("python")
        return commands, link.read_text() if link.exists() else None

    return provide


@pytest.mark.parametrize("users", [None, CUDA, OLD])
def test_an_amd_machine_gets_a_rocm_build_of_its_own(provide, users):
    commands, link = provide(amd=True, users=users)
    assert commands[-1].endswith("--python python torch==2.13.0 --torch-backend rocm7.2")
    assert link is None


@pytest.mark.parametrize(("amd", "users"), [(True, ROCM), (False, CUDA)])
def test_a_suitable_pytorch_is_borrowed(provide, amd, users):
    assert provide(amd=amd, users=users) == ([], "/theirs\n")


@pytest.mark.parametrize("version", ["3.5.1", "3.6.0", "3.8.0", "3.9.0+git1"])
@pytest.mark.parametrize(("name", "chip"), [("rdna2", 100300), ("cdna3", 90402)])
def test_a_pytorch_is_borrowed_only_if_the_family_takes_its_triton(provide, monkeypatch, name, chip, version):
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    plugin = Registry.load().plugins[name]
    _, link = provide(amd=True, users=ROCM._replace(triton=version), chip=chip)
    assert (link is None) == bool(plugin.toolchain.problem(plugin.family.cards[0]))


def test_the_probe_finds_this_pytorch_and_its_triton():
    found = setup_env.find_torch(sys.executable)
    assert (found.version, found.triton) == (torch.__version__, triton.__version__)


def test_a_wrong_pytorch_in_the_environment_is_reported_not_replaced(provide):
    with pytest.raises(SystemExit, match="ROCm build"):
        provide(amd=True, present=CUDA)
