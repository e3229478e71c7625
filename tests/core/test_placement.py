import sysconfig
from types import SimpleNamespace

import pytest
import torch

from engine import EngineError
from engine.platform.machine import DriverGpu, Machine, describe_gpu, read_driver
from engine.platform.placement import place
from engine.platform.registry import Registry


@pytest.fixture
def registry(monkeypatch):
    import triton  # noqa: F401 (so that other tests get it as they would have)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return Registry.load()


def rocm(*archs):
    properties = [
        SimpleNamespace(
            name="Card", gcnArchName=arch, multi_processor_count=36, total_memory=2**35, shared_memory_per_block=2**16
        )
        for arch in archs
    ]
    return Machine("ROCm", tuple(describe_gpu(each, "ROCm") for each in properties))


@pytest.mark.parametrize(
    ("arch", "name", "units"),
    [
        ("gfx90a:sramecc+:xnack-", "cdna2", 36),
        ("gfx942", "cdna3", 36),
        ("gfx950", "cdna4", 36),
        ("gfx1030", "rdna2", 72),
        ("gfx1100", "rdna3", 72),
        ("gfx1151", "rdna3", 72),
        ("gfx1201", "rdna4", 72),
    ],
)
def test_each_card_gets_its_family(registry, arch, name, units):
    placement = place(rocm(arch), registry)
    assert (placement.family.name, placement.target.compute_units) == (name, units)


def test_an_integrated_gpu_is_passed_over(registry):
    placement = place(rocm("gfx1036", "gfx1030"), registry)
    assert placement.device == torch.device("cuda", 1)
    assert "gfx1036" in placement.notes[0]


def test_an_unknown_card_runs_the_reference_and_says_so(registry):
    placement = place(rocm("gfx1010"), registry)
    assert placement.family is None
    assert "No plugin serves gfx1010" in placement.notes[0]


def test_a_plugin_can_be_forced(registry):
    placement = place(rocm("gfx942"), registry, plugin="cdna2")
    assert (placement.family.name, placement.notes) == ("cdna2", ("Plugin cdna2 was not written for gfx942.",))
    assert place(rocm("gfx942"), registry, plugin="reference").family is None
    with pytest.raises(EngineError, match="TRITON_INTERPRET=1"):
        place(Machine("CPU"), registry, plugin="cdna2")


def test_a_missing_plugin_gets_its_install_command(registry):
    del registry.plugins["cdna3"]
    with pytest.raises(EngineError, match=r'gfx942.*pip install "\.\[cdna3\]"'):
        place(rocm("gfx942"), registry)


@pytest.mark.parametrize(
    ("build", "denied", "expected"),
    [
        ("CUDA", (), "PyTorch is a CUDA build.*rocm7.2"),
        ("CPU", (), "PyTorch is a CPU build"),
        ("ROCm", ("/dev/kfd",), "cannot open /dev/kfd.*usermod"),
        ("ROCm", (), "HIP_VISIBLE_DEVICES=''"),
    ],
)
def test_an_unseen_card_is_no_silent_cpu_run(registry, monkeypatch, build, denied, expected):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    machine = Machine(build, driver_gpus=(DriverGpu("gfx90a", denied),))
    with pytest.raises(EngineError, match=expected):
        place(machine, registry)
    assert place(machine, registry, on_cpu=True).device.type == "cpu"


def test_a_laptops_graphics_do_not_stop_a_cpu_run(registry):
    assert place(Machine("CPU", driver_gpus=(DriverGpu("gfx1036"),)), registry).device.type == "cpu"


def test_no_compiler(registry, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EngineError, match=r"C compiler.*apt install gcc"):
        place(rocm("gfx942"), registry)


def test_no_python_headers(registry, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(EngineError, match=r"Python\.h.*apt install python3\.\d+-dev"):
        place(rocm("gfx942"), registry)


def test_a_triton_that_dropped_the_card(registry, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.9.0")
    with pytest.raises(EngineError, match="does not support gfx1030"):
        place(rocm("gfx1030"), registry)


def test_the_drivers_files(tmp_path):
    for node, (simds, version) in enumerate([(0, 0), (416, 90010), (144, 100300)]):
        folder = tmp_path / f"sys/devices/virtual/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(
            f"simd_count {simds}\ngfx_target_version {version}\ndrm_render_minor {127 + node}\n"
        )
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/kfd").touch()
    (tmp_path / "dev/dri/renderD128").touch()
    assert read_driver(tmp_path) == (DriverGpu("gfx90a"), DriverGpu("gfx1030", ("/dev/dri/renderD129",)))
