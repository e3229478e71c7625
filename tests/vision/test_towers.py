"""The vision towers and their processors against transformers, without the rest of the engine."""

import functools
import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from engine import EngineError
from engine.config.options import merged
from engine.layers import Config, Context, Parallel
from engine.model.checkpoint.source import Source
from engine.planner.vision import read_processor_settings
from engine_models.vision import vit
from support import published, tiny, towers
from support.matrix import in_ci
from support.memory import LiveTensors
from support.plugins import DEVICE, FAMILIES, ON_GPU, family, target_for
from support.towers import MODELS, PUBLISHED, OurTower, make_processor, picture, transformers_features

TOWERS = ["ministral3", "qwen3_5", "qwen3_vl", "gemma3", "gemma4", "kimi_k25", "smolvlm"]
PICTURES = [picture(301, 170), picture(58, 83)]  # one is shrunk, and the other is under Qwen's least area
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """By name: a tiny checkpoint, and transformers' model for it."""

    @functools.cache
    def make(name):
        source = towers.TinyVision(name, tmp_path_factory.mktemp(name))
        return source, source.load()

    return make


def tiny_files(name):
    return MODELS[name]["config"], MODELS[name]["settings"]


def expected_features(model, config, settings, image):
    return transformers_features(model, towers.transformers_inputs(config, settings, [image])[0])


def assert_exact(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


def assert_within_rounding(got, model, inputs):
    """Our error against fp32 is at most twice that of transformers in the same dtype."""
    expected = transformers_features(model, inputs)
    theirs = transformers_features(towers.rounded(model, got.dtype), inputs)
    for summary in (torch.mean, torch.max):
        assert summary((got - expected).abs()) <= 2 * summary((theirs - expected).abs())


class Threads:
    """The ranks of a tensor-parallel group, a thread each."""

    def __init__(self, size):
        self._barrier = threading.Barrier(size)
        self._partials = [None] * size
        self._own = threading.local()
        self.sent = set()

    def all_reduce(self, partial):
        self.sent.add(partial.dtype)
        self._partials[self._own.rank] = partial.clone()
        self._barrier.wait()
        partial.copy_(torch.stack(self._partials).sum(0))
        self._barrier.wait()

    def encode(self, image, *files, **options):
        size = len(self._partials)
        ranks = [OurTower(*files, parallel=Parallel(rank, size, collectives=self), **options) for rank in range(size)]

        def work(rank):
            self._own.rank = rank
            try:
                return ranks[rank](image)
            except Exception:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(size) as pool:
            first, *others = pool.map(work, range(size))
        assert all(torch.equal(first, other) for other in others)
        return first


@pytest.mark.parametrize("name", in_ci(list(MODELS), *TOWERS))
def test_features_and_tokens_match_transformers(checkpoints, name):
    source, model = checkpoints(name)
    ours = OurTower(source.config, source.settings, source.folder)
    for image in PICTURES:
        inputs, (text,) = source.inputs([image])
        processed = ours.processor(image)
        features = ours.encode(processed)
        assert_exact(features, transformers_features(model, inputs))
        assert processed.pixels.dtype == "uint8"
        tokens, around = ours.processor.tokens(processed.grid, source.encode), ours.processor.surrounding_text
        assert [*source.encode(around), *tokens, *source.encode(around)] == source.encode(text)
        assert [ours.processor.placeholder] == source.encode(source.placeholder)
        assert tokens.count(ours.processor.image_token) == ours.processor.num_features(processed.grid) == len(features)
        assert features.shape[1] == ours.tower.depth * source.config["text_config"]["hidden_size"]


# The towers have four heads, so one of five ranks has none.
@pytest.mark.parametrize(("name", "ranks"), [(name, ranks) for name in TOWERS for ranks in (2, 3)] + [("qwen3_5", 5)])
def test_ranks_share_a_tower(checkpoints, name, ranks):
    source, model = checkpoints(name)
    got = Threads(ranks).encode(PICTURES[0], source.config, source.settings, source.folder)
    assert_exact(got, transformers_features(model, source.inputs(PICTURES[:1])[0]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in TOWERS),
        ("ministral3", {"vision_config": {"hidden_act": "gelu"}, "multimodal_projector_bias": True}),
        ("ministral3", {"text_config": {"rms_norm_eps": 4.0}}),
        ("gemma3", {"vision_config": {"layer_norm_eps": 0.5}}),
        ("gemma4", {"vision_config": {"standardize": False, "rms_norm_eps": 0.5}}),
        ("kimi_k25", {"projection_layer_norm_eps": 0.5}),
    ],
)
def test_transformers_own_names_and_other_configs(name, changes):
    config, settings = merged(MODELS[name]["config"], changes), MODELS[name]["settings"]
    model, ours = towers.side_by_side(config, settings, torch.float32, "cpu")
    assert_exact(ours(PICTURES[1]), expected_features(model, config, settings, PICTURES[1]))


def test_a_long_picture_goes_through_the_mlp_in_runs(checkpoints, monkeypatch):
    source, model = checkpoints("qwen3_vl")
    monkeypatch.setattr(vit, "_MLP_TOKENS", 48)
    got = OurTower(source.config, source.settings, source.folder)(PICTURES[0])
    assert_exact(got, transformers_features(model, source.inputs(PICTURES[:1])[0]))


def rewritten(source, folder, stored, plain, **changes):
    """Writes the checkpoint with other tensors, and returns transformers' model with the `plain` ones."""
    tiny._write(folder / "ours", source.config | changes, source.tensors | stored)
    tiny._write(folder / "plain", source.config, source.tensors | plain)
    return transformers.AutoModelForImageTextToText.from_pretrained(folder / "plain", dtype=torch.float32)


def test_a_quantized_tower(checkpoints, tmp_path):
    source, _ = checkpoints("ministral3")
    stored, plain = {}, {}
    for name, weight in source.tensors.items():
        if "vision_tower" in name and (quantized := tiny._block_fp8(name, weight.float())):
            stored |= quantized[0]
            plain[name] = quantized[1]
    assert len(plain) == 14
    config = source.config | {"quantization_config": published.BLOCK_FP8}
    expected = transformers_features(rewritten(source, tmp_path, stored, plain), source.inputs(PICTURES[:1])[0])
    for ranks in (1, 3):
        assert_exact(Threads(ranks).encode(PICTURES[0], config, source.settings, tmp_path / "ours"), expected)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_fp16_holds_updates_beyond_its_range(checkpoints, tmp_path, name, ranks):
    source, _ = checkpoints(name)
    loud = re.compile(r"(visual\.blocks|vision_tower.*)\.0\.mlp\.(linear_fc|\w+_proj\.linear).*weight")
    tensors = {key: x * 2 ** (9 if name == "qwen3_vl" else 6) for key, x in source.tensors.items() if loud.search(key)}
    model = rewritten(source, tmp_path, tensors, tensors)
    inputs = source.inputs(PICTURES[:1])[0]
    assert not transformers_features(towers.rounded(model, torch.float16), inputs).isfinite().all()
    group = Threads(ranks)
    got = group.encode(PICTURES[0], source.config, source.settings, tmp_path / "ours", dtype=torch.float16)
    torch.testing.assert_close(got.float(), transformers_features(model, inputs), atol=0.01, rtol=0)
    assert group.sent <= {torch.float16}


@pytest.mark.parametrize("name", TOWERS)
def test_dummy_weights(name):
    ours = OurTower(*tiny_files(name), dtype=torch.float16)
    for blank in (ours.processor.smallest(), ours.processor.largest()):
        features = ours.encode(blank)
        assert len(features) == ours.processor.num_features(blank.grid)
        assert features.isfinite().all()


_KERNEL_CASES = [(name, "cdna3") for name in TOWERS] + [("kimi_k25", name) for name in FAMILIES if name != "cdna3"]


@pytest.mark.parametrize(("name", "plugin"), _KERNEL_CASES if ON_GPU else in_ci(_KERNEL_CASES, ("kimi_k25", "cdna3")))
def test_a_familys_kernels(name, plugin):
    config, settings = tiny_files(name)
    dtype = family(plugin).family.dtypes[0]
    model, ours = towers.side_by_side(config, settings, dtype, DEVICE, plugin=plugin, target=target_for(plugin))
    assert {operation.chosen.plugin for operation in ours.operations.values()} == {plugin}
    image = picture(90, 20)
    assert_within_rounding(ours(image), model, towers.transformers_inputs(config, settings, [image])[0])


@pytest.mark.matrix
def test_smolvlm_on_its_real_weights():
    folder = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    sizes = {"size": {"longest_edge": 1024}}
    ours = OurTower(config, read_processor_settings(Source(str(folder))) | sizes, folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | sizes
    inputs, (text,) = towers.transformers_inputs(config, settings, [picture(900, 400)])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processed, expected = ours.processor(picture(900, 400)), transformers_features(model, inputs)
    assert (ours.encode(processed) - expected).abs().max() <= 1e-4 * expected.abs().max()
    encode = functools.partial(transformers.AutoTokenizer.from_pretrained(folder).encode, add_special_tokens=False)
    assert ours.processor.tokens(processed.grid, encode) == encode(text)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_parameter_counts(name):
    config, settings = PUBLISHED[name]
    with torch.device("meta"):
        tensors = towers.transformers_model(config).state_dict()
    expected = sum(tensor.numel() for key, tensor in tensors.items() if towers.IN_TOWER.search(key))
    context = Context(torch.bfloat16, torch.bfloat16, 16)
    towers.vision_of(config).tower(Config(config), context, make_processor(config, settings))
    assert sum(layer.parameters for layer in context.layers) == expected
    assert 9e7 < expected < 6e8


@pytest.mark.parametrize(
    ("dtype", "ranks"), in_ci([(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 8)], (torch.bfloat16, 1))
)
@pytest.mark.parametrize("name", PUBLISHED)
def test_peak_bytes_bounds_the_largest_picture(name, dtype, ranks):
    config, settings = PUBLISHED[name]
    fewer = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]} if "Qwen" in name else {"num_hidden_layers": 2}
    config = merged(config, {"vision_config": fewer})
    ours = OurTower(config, settings, dtype=dtype, device="meta", parallel=Parallel(0, ranks))
    pixels, grid = ours.processor.largest()
    pixels = torch.empty(pixels.shape, dtype=torch.uint8, device="meta")
    with LiveTensors() as live:
        ours.tower(pixels, grid)
    assert live.peak <= ours.tower.peak_bytes(grid) <= 2 * live.peak + 2**27


@pytest.mark.gpu
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_sizes_on_a_gpu(name):
    config, settings = PUBLISHED[name]
    target = target_for("hopper")
    plugin = next(each for each in FAMILIES if target.arch in family(each).family.archs)
    dtype = family(plugin).family.dtypes[0]
    model, ours = towers.side_by_side(config, settings, dtype, DEVICE, plugin=plugin, target=target)
    image = picture(1024, 1024)
    assert_within_rounding(ours(image), model, towers.transformers_inputs(config, settings, [image])[0])
    pixels, grid = ours.processor.largest()
    pixels = torch.from_numpy(pixels).to(DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        features = ours.tower(pixels, grid)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before <= ours.tower.peak_bytes(grid)
    assert features.isfinite().all()


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("Mistral-Small-4", 3025),
        ("Qwen3.5-27B", 16384),
        ("Gemma-3-27B", 256),
        ("Gemma-4-31B", 280),
        ("SmolVLM-256M", 1088),
    ],
)
def test_the_published_limits(name, most):
    processor = make_processor(*PUBLISHED[name])
    assert processor.num_features(processor.largest().grid) == most


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in TOWERS if name != "qwen3_vl"),
        ("ministral3", {"size": {"longest_edge": 100}}),
        ("qwen3_5", {"min_pixels": 300_000, "max_pixels": 300_000}),
        ("kimi_k25", {"in_patch_limit": 100, "patch_limit_on_one_side": 15}),
        ("smolvlm", {"size": {"longest_edge": 129}}),
    ],
)
def test_no_shape_has_more_features_than_the_largest(name, kwargs):
    processor = make_processor(*tiny_files(name), **kwargs)
    generator = random.Random(0)
    sizes = [(1, 1), (10000, 3), (3, 10000), (200, 1), (1, 201), (6400, 32), (139, 139), (500, 500), (223, 97)]
    sizes += [tuple(int(2 ** generator.uniform(0, 9.5)) for _ in "wh") for _ in range(40)]
    counts, reasons = [], []
    for size in sizes:
        try:
            counts.append(processor.num_features(processor(Image.new("RGB", size)).grid))
        except ValueError as error:
            reasons.append(str(error))
    assert all(reason.startswith("it is too narrow") for reason in reasons)
    assert len(counts) >= 35
    most = processor.num_features(processor.largest().grid)
    assert min(counts) >= 1
    assert most / 2 <= max(counts) <= most


@pytest.mark.parametrize(
    ("name", "kwargs", "settings"),
    [
        ("ministral3", {"size": {"longest_edge": 200}}, {"size": {"longest_edge": 200}}),
        ("qwen3_5", {"max_pixels": 16384, "fps": 2}, {"size": {"shortest_edge": 8192, "longest_edge": 16384}}),
        ("qwen3_5", {"size": {"longest_edge": 16384}}, {"size": {"shortest_edge": 8192, "longest_edge": 16384}}),
        (
            "qwen3_5",
            {"images_kwargs": {"min_pixels": 90_000, "max_pixels": 200_000}},
            {"size": {"shortest_edge": 90_000, "longest_edge": 200_000}},
        ),
        ("gemma4", {"max_soft_tokens": 140}, {"max_soft_tokens": 140}),
        ("smolvlm", {"do_image_splitting": False}, {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 128}}, {"size": {"longest_edge": 128}}),
        ("kimi_k25", {"max_patches": 50}, {"media_proc_cfg": {"in_patch_limit": 50}}),
        ("kimi_k25", {"size": {"max_height": 8, "max_width": 8}}, {"media_proc_cfg": {"patch_limit_on_one_side": 8}}),
    ],
)
def test_kwargs_resize_as_in_transformers(name, kwargs, settings):
    config, usual = tiny_files(name)
    if name == "gemma4":
        config = merged(config, {"vision_config": {"position_embedding_size": 512}})
    model, ours = towers.side_by_side(config, usual, torch.float32, "cpu")
    processed = make_processor(config, usual, **kwargs)(PICTURES[0])
    assert processed.grid != ours.processor(PICTURES[0]).grid
    assert_exact(ours.encode(processed), expected_features(model, config, merged(usual, settings), PICTURES[0]))


def test_the_last_spelling_of_a_limit_wins():
    config, settings = tiny_files("qwen3_5")
    for earlier in ({}, {"max_pixels": 2**22}):
        processor = make_processor(config, settings | {"max_pixels": 2**24}, **earlier, size={"longest_edge": 2**20})
        assert processor.num_features(processor.largest().grid) == 1024
    processor = make_processor(*tiny_files("kimi_k25"), in_patch_limit=9000, max_patches=16)
    assert processor(picture(280, 280)).grid == (4, 4)


@pytest.mark.parametrize(
    "changes",
    [
        {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.6, 0.9], "resample": 0},
        {"do_normalize": False, "rescale_factor": 0.01},
    ],
)
def test_the_checkpoints_settings_reach_the_pixels(checkpoints, changes):
    source, model = checkpoints("qwen3_5")
    got = OurTower(source.config, source.settings | changes, source.folder)(PICTURES[0])
    assert_exact(got, transformers_features(model, source.inputs(PICTURES[:1], **changes)[0]))


@pytest.mark.parametrize("name", TOWERS)
def test_missing_files_and_unknown_kwargs_are_refused(name):
    config, settings = tiny_files(name)
    with pytest.raises(EngineError, match=r"no preprocessor_config\.json"):
        make_processor(config, {})
    with pytest.raises(EngineError, match="no vision_config"):
        make_processor(config | {"vision_config": None}, settings)
    with pytest.raises(EngineError, match="does not take 'image_mean'"):
        make_processor(config, settings, image_mean=[0, 0, 0])


@pytest.mark.parametrize(
    ("name", "changes", "settings", "kwargs", "message"),
    [
        ("qwen3_5", {}, {}, {"max_pixels": 0}, "mm_processor_kwargs.*max_pixels"),
        ("qwen3_5", {}, {}, {"max_pixels": 10**30}, "max_pixels"),
        ("qwen3_5", {}, {}, {"size": {"height": 5}}, "unknown field `height`"),
        ("qwen3_5", {}, {}, {"images_kwargs": 3}, "does not take 'images_kwargs'"),
        ("qwen3_5", {"hidden_size": 1152}, {}, {"max_pixels": 2**28}, "Lower the limit"),
        ("qwen3_5", {}, {"patch_size": 14}, {}, "patch_size is 14"),
        ("qwen3_5", {}, {"do_resize": False}, {"max_pixels": 9}, "preprocessor_config.json: do_resize"),
        ("qwen3_5", {"hidden_act": "silu"}, {}, {}, "hidden_act"),
        ("qwen3_5", {"out_hidden_size": 32}, {}, {}, "out_hidden_size"),
        ("qwen3_5", {"num_heads": 16}, {}, {}, "heads of 6"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 3]}, {}, {}, "deepstack_visual_indexes"),
        ("ministral3", {}, {}, {"size": {"longest_edge": "large"}}, "longest_edge"),
        ("ministral3", {"rope_parameters": {"rope_type": "yarn"}}, {}, {}, "rope_type"),
        ("gemma3", {}, {}, {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3", {}, {}, {"size": {"height": 56, "width": 56}}, "size is 56"),
        ("gemma4", {}, {}, {"max_soft_tokens": 100}, "max_soft_tokens"),
        ("gemma4", {}, {}, {"max_soft_tokens": 1120}, "too few positions"),
        ("gemma4", {"use_clipped_linears": True}, {}, {}, "use_clipped_linears"),
        ("kimi_k25", {"norm_type": "rmsnorm"}, {}, {}, "norm_type"),
        ("kimi_k25", {}, {"media_proc_cfg": {"fixed_output_tokens": 9}}, {}, "fixed_output_tokens"),
        ("kimi_k25", {}, {}, {"size": {"max_height": 8, "max_width": 9}}, "equal max_height"),
        ("smolvlm", {}, {}, {"max_image_size": {"longest_edge": 32}}, "max_image_size is 32"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, changes, settings, kwargs, message):
    config, settings = (
        merged(MODELS[name]["config"], {"vision_config": changes}),
        merged(MODELS[name]["settings"], settings),
    )
    context = Context(torch.float32, torch.float32, 16)
    with pytest.raises(EngineError, match=message):
        towers.vision_of(config).tower(Config(config), context, make_processor(config, settings, **kwargs))


def test_start_up_needs_no_transformers(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    for config, settings in PUBLISHED.values():
        processor = make_processor(config, settings)
        assert 0 < processor.num_features(processor.smallest().grid) <= processor.num_features(processor.largest().grid)


@pytest.mark.matrix
def test_the_timing_script():
    script = Path(__file__).parents[2] / "scripts" / "time_towers.py"
    command = [sys.executable, script, *TOWERS, "--size", "200", "150", "--repeats", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [line.split(" | ") for line in done.stdout.splitlines()[4:]]
    assert [row[0].removeprefix("| ") for row in rows] == TOWERS, done.stderr
    assert all(float(row[5]) < (0.05 if ON_GPU else 1e-5) for row in rows)
