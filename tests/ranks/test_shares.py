"""Who gets which heads, columns, GPUs and requests."""

import pytest
import torch

from engine import EngineError
from engine.frontend.routing import Router
from engine.model.layers.parallel import Parallel
from engine.platform.machine import DriverGpu, Machine, read_driver
from engine.platform.placement import Demand, place
from engine.platform.registry import Registry
from engine.spec.target import Target


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (9, 3), (8, 1), (6, 2), (3, 3)])
@pytest.mark.parametrize("size", [1, 2, 3, 6, 8])
def test_each_head_counts_on_one_rank_which_has_its_kv_head(heads, kv_heads, size):
    shares = [Parallel(rank, size).share_heads(heads, kv_heads) for rank in range(size)]
    assert [head for share in shares if not share.spare for head in share.own] == list(range(heads))
    assert not shares[0].spare
    for share in shares:
        assert {head // (heads // kv_heads) for head in share.own} == set(share.kv)


@pytest.mark.parametrize(("width", "size", "unit"), [(2048, 8, 128), (1536, 8, 64), (640, 4, 32), (18432, 6, 128)])
def test_columns_are_cut_at_the_coarsest_even_edges(width, size, unit):
    shares = [Parallel(rank, size).share_columns(width) for rank in range(size)]
    assert [column for share in shares for column in share] == list(range(width))
    assert all(share.start % unit == 0 and len(share) <= 1.15 * width / size for share in shares)


def machine(archs, hives=None, seen=None):
    cards = tuple(DriverGpu(arch, hive=hive) for arch, hive in zip(archs, hives or [0] * len(archs), strict=True))
    gpus = (
        Target(name="Card", arch=arch, compute_units=8, memory_bytes=2**35, lds_bytes=2**16) for arch in archs[:seen]
    )
    return Machine("ROCm", tuple(gpus), cards)


@pytest.fixture
def placed(monkeypatch):
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def placed(machine, ranks=1, group=1, **more):
        demands = (Demand(rank, ranks, group, **more) for rank in range(ranks))
        placements = [place(machine, Registry.load(), plugin="reference", demand=demand) for demand in demands]
        return [each.device.index for each in placements], " ".join(placements[0].notes)

    return placed


def test_a_group_stays_inside_a_hive(placed):
    two_hives = machine(["gfx90a"] * 8, [1, 2] * 4)
    assert placed(two_hives, 8, 4) == ([0, 2, 4, 6, 1, 3, 5, 7], "")
    assert placed(machine(["gfx90a"] * 3, [1, 2, 2]), 2, 2) == ([1, 2], "")
    assert "crosses PCIe" in placed(two_hives, 8, 8)[1]
    assert "crosses PCIe" in placed(machine(["gfx1030"] * 2), 2, 2)[1]


def test_too_few_or_mixed_gpus(placed):
    with pytest.raises(EngineError, match=r"has 1 of gfx1030.*cannot mix that with GPU 0 \(gfx1036\)"):
        placed(machine(["gfx1036", "gfx1030"]), 2, 2)
    assert placed(machine(["gfx942"]), 2, 2, may_share=True) == ([0, 0], "")


def test_stacked_visibility_variables(placed, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert placed(machine(["gfx942"] * 4, seen=1)) == ([0], "GPU 0 is physical card 3.")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    with pytest.raises(EngineError, match="ROCR_VISIBLE_DEVICES=2,3 with HIP_VISIBLE_DEVICES=2,3"):
        placed(machine(["gfx942"] * 4, seen=0))


def test_hives_come_from_the_drivers_links(tmp_path):
    # Node 0 is the CPU. Type 11 is XGMI, and 2 is PCIe.
    for node, links in enumerate([[], [(0, 11), (3, 11)], [(0, 11), (1, 2)], [(0, 2)], [(3, 11)]]):
        folder = tmp_path / f"sys/devices/virtual/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count {node}\ngfx_target_version 90010\n")
        for index, (peer, kind) in enumerate(links):
            (folder / f"io_links/{index}").mkdir(parents=True)
            (folder / f"io_links/{index}/properties").write_text(f"type {kind}\nnode_to {peer}\n")
    first, alone, third, fourth = (card.hive for card in read_driver(tmp_path))
    assert first == third == fourth != alone == 0


def test_replicas_get_requests_by_cached_prefix_until_they_are_busy():
    router, (one, two) = Router(2, by_prefix=True), torch.arange(128).view(2, 64).tolist()
    assert [router.assign(0, one), router.assign(1, two)] == [0, 1]
    assert [router.assign(id_, [*two, id_]) for id_ in range(2, 7)] == [1, 1, 1, 1, 0]
    assert [router.release(3), router.release(3)] == [1, None]
