"""How one budget of bytes is divided between the cache groups."""

from types import SimpleNamespace

import pytest

from engine.config.options import parse_options
from engine.spec.cache_group import FULL, STATE, CacheGroup
from engine.utils.errors import EngineError
from engine.worker.cache_sizes import RankMemory, divide, fit_max_length
from engine.worker.memory import free_on_apu

WINDOW = CacheGroup("window", 64)  # 5 blocks of 16
STRIDED = CacheGroup("full", stride=128)  # a block for 8 of the others
USABLE = 4 * (5 + 2) + 3 * 16  # by 4 requests, and 3 steps of 256 tokens


def sized(*ranks, **options):
    """Each rank is its bytes of room, and the bytes of a block by group. The model's context is 1,000 blocks."""
    plan = SimpleNamespace(
        page_size=16,
        max_length=options.get("max_model_len", 16_000),
        max_num_seqs=4,
        token_budget=256,
        snapshots=3,
        drafts=0,
        unsplit_tokens=0,
        is_encoder=False,
        parallel=SimpleNamespace(stages=len(ranks)),
        placement=SimpleNamespace(device=SimpleNamespace(type="cuda")),
    )
    parsed = parse_options({"model": "any", "enable_prefix_caching": False, **options})
    blocks = divide([RankMemory(*rank) for rank in ranks], plan, parsed)
    return blocks, fit_max_length(blocks, plan, parsed)


@pytest.mark.parametrize(
    ("room", "block_bytes", "blocks", "max_length"),
    [
        (5000, {FULL: 2}, {FULL: 2500}, 16_000),
        (500, {FULL: 2}, {FULL: 250}, 4000),
        (5000, {WINDOW: 1}, {WINDOW: USABLE}, 16_000),
        (5, {WINDOW: 1}, {WINDOW: 5}, 16_000),
        (4, {WINDOW: 1}, {WINDOW: 4}, 64),
        (5000, {FULL: 1, WINDOW: 3}, {FULL: 5000 - 3 * USABLE, WINDOW: USABLE}, 16_000),
        (1030, {FULL: 1, WINDOW: 3}, {FULL: 1000, WINDOW: 10}, 16_000),
        (500, {FULL: 1, WINDOW: 3}, {FULL: 500 - 3 * (5 + 16), WINDOW: 5 + 16}, 437 * 16),
        (5000, {FULL: 1, STRIDED: 2}, {FULL: 4000, STRIDED: 500}, 16_000),
        (500, {FULL: 1, STRIDED: 2}, {FULL: 400, STRIDED: 50}, 6400),
        (5000, {FULL: 1, STATE: 99}, {FULL: 5000, STATE: 4 + 3}, 16_000),
    ],
)
def test_one_request_comes_first_and_windows_take_what_they_can_use(room, block_bytes, blocks, max_length):
    assert sized((room, block_bytes)) == (blocks, max_length)
    assert sized((10**9, block_bytes), kv_cache_memory_bytes=room) == (blocks, max_length)


def test_spare_memory_keeps_windows_for_prefix_hits():
    assert sized((5000, {WINDOW: 1}), enable_prefix_caching=True)[0] == {WINDOW: 5000}
    blocks, _ = sized((100_000, {FULL: 1, WINDOW: 3}), enable_prefix_caching=True)
    assert 3 * (blocks[WINDOW] - USABLE) == pytest.approx(10_000, rel=0.01)
    assert 99_990 < blocks[FULL] + 3 * blocks[WINDOW] <= 100_000


def test_stages_may_hold_different_groups_or_none():
    blocks, _ = sized((3000, {FULL: 2}), (40, {WINDOW: 1, STATE: 9}), (1, {}))
    assert list(blocks.items()) == [(FULL, 1500), (STATE, 7), (WINDOW, 40)]
    assert FULL in sized((1, {STATE: 9}))[0]


def test_an_override_is_for_each_paged_group():
    assert sized((99, {FULL: 1, WINDOW: 3}), num_gpu_blocks_override=7) == ({FULL: 7, WINDOW: 7}, 7 * 16)


@pytest.mark.parametrize(
    ("room", "options", "message"),
    [
        (3, {}, "No memory is left"),
        (99, {"kv_cache_memory_bytes": 3}, "at least one block: 4 bytes"),
        (99, {"num_gpu_blocks_override": 25}, "does not fit"),
        (500, {"max_model_len": 16_000}, "fewer than --max-model-len 16000"),
    ],
)
def test_too_little_memory_is_explained(room, options, message):
    with pytest.raises(EngineError, match=message):
        sized((room, {FULL: 1, WINDOW: 3}), **options)


@pytest.mark.parametrize(
    ("gpu", "host", "available", "wanted"), [(90, 100, 70, 60), (50, 100, 70, 50), (96, 30, 9, 96)]
)
def test_an_apu_leaves_the_host_room(gpu, host, available, wanted):
    meminfo = f"MemTotal: {host << 20} kB\nMemAvailable: {available << 20} kB\nHugePages_Total: 0\n"
    assert free_on_apu(gpu << 30, gpu << 30, meminfo) == wanted << 30
