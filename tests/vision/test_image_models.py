"""Models that see images, against transformers: through the step loop in this process, and through `LLM`."""

import hashlib
import itertools
import json

import pytest
from safetensors.torch import load_file, save_file

from engine import LLM, SamplingParams
from engine.scheduler.image import Image, PromptImage
from engine.worker import memory
from support import inprocess, oracle
from support.checkpoints import random_prompts
from support.drafting import Bench, graphed, replies
from support.matrix import in_ci
from support.plugins import FAMILIES, ON_GPU
from support.towers import IMAGE, MODELS, TinyVision, picture

WIDE, TALL, OTHER = picture(301, 170), picture(58, 83), picture(301, 170, seed=1)
CHATS = [("Compare @ with @ in words.", [TALL, WIDE]), ("@What is it?", [WIDE]), ("@What is it?", [OTHER])]


def placed(bench, prompt, pictures):
    """`Request.images` for a prompt that transformers has expanded."""
    processor = bench.runner.plan.vision.processor
    positions = iter([position for position, token in enumerate(prompt) if token == IMAGE])
    images = []
    for pixels, grid in map(processor, pictures):
        own = enumerate(itertools.islice(positions, processor.num_features(grid)))
        runs = [list(run) for _, run in itertools.groupby(own, lambda pair: pair[1] - pair[0])]
        image = Image(hashlib.sha256(pixels.tobytes()).digest(), grid, pixels.shape, pixels.tobytes())
        images.append(PromptImage(image, [(run[0][1], len(run)) for run in runs]))
    return images


def cases_of(tiny, model, chats):
    """Each chat's tokens, transformers with its pictures, and those pictures."""
    return [(*tiny.prompt(model, text.replace("@", tiny.marker), pictures), pictures) for text, pictures in chats]


def run(bench, cases, tokens):
    images = [placed(bench, prompt, pictures) for prompt, _, pictures in cases]
    # A random model can write the image token, for which transformers would then want another feature.
    return bench.run([prompt for prompt, _, _ in cases], tokens, stop_tokens=frozenset([IMAGE]), images=images)


def assert_exact(cases, runs):
    for (_, model, _), each in zip(cases, runs, strict=True):
        oracle.assert_exact(model, [each])


@pytest.mark.parametrize("name", in_ci(MODELS, *(name for name in MODELS if name not in ("qwen3_5_moe", "mistral4"))))
def test_cold_cached_chunked_preempted_and_beside_text(name, tmp_path):
    tiny = TinyVision(name, tmp_path)
    cases = cases_of(tiny, tiny.load(), [*CHATS, ("Only text, beside the others.", [])])
    longest = max(len(prompt) for prompt, _, _ in cases)
    blocks = -(-(longest + 40) // 8)
    bench = Bench(tiny.folder, device="cpu", max_num_batched_tokens=19, block_size=8, num_gpu_blocks_override=blocks)
    cold = run(bench, cases[:1], 3)
    assert replies(run(bench, cases[:1], 3)) == replies(cold)
    assert bench.scheduler.stats.prefix_hits == (longest - 1) // 8 * 8
    assert_exact([cases[0], *cases[::-1]], cold + run(bench, cases[::-1], 38))
    assert bench.scheduler.stats.encoded_images == 3


@pytest.mark.parametrize(
    ("name", "family"),
    in_ci(list(itertools.product(["qwen3_vl", "gemma3", "qwen3_5"], FAMILIES)), ("qwen3_vl", "cdna3")),
)
def test_in_graphs_and_with_drafts(name, family, tmp_path, monkeypatch):
    tiny = TinyVision(name, tmp_path)
    cases = cases_of(tiny, tiny.load(device=oracle.DEVICE), [("Text.", []), ("So @", [TALL]), *CHATS * ON_GPU])
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 60, "max_model_len": 256}
    bench, phases = graphed(monkeypatch, Bench(tiny.folder, "ngram", 2, plugin=family, dtype="float32", **sizes))
    greedy = []
    for prompt, model, _ in cases:
        reply = []
        for _ in range(5):
            reply.append(oracle.logprobs(model, prompt, [*reply, 0])[-1].argmax().item())
        greedy.append((prompt, reply, None))
    bench.dictate(greedy, "some")
    assert_exact(cases, run(bench, cases, 5))
    assert (phases["eager"], bool(phases["prefill"]), bool(phases["verify"])) == (0, True, True)
    assert bench.beside_prompts["drafted"] or name != "qwen3_vl"  # whose picture needs a second step


def test_a_last_chunk_of_one_image_token_is_no_decode_step(tmp_path):
    tiny = TinyVision("qwen3_vl", tmp_path)
    model = tiny.load()
    prompt, with_images = tiny.prompt(model, "See " + tiny.placeholder, [TALL])
    bench = Bench(tiny.folder, "ngram", 2, device="cpu", max_num_batched_tokens=len(prompt) - 1)
    bench.dictate([(prompt, [1] * 9, None)], "all")
    cases = [(prompt, with_images, [TALL])]
    assert_exact(cases, run(bench, cases, 4))


LAYOUTS = {
    "weights": {"tensor_parallel_size": 2},
    "data": {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"},
    "three": {"tensor_parallel_size": 3, "enable_expert_parallel": True},
    "stages": {"pipeline_parallel_size": 2},
    "three stages": {"pipeline_parallel_size": 3},
    "replicas": {"data_parallel_size": 2},
}


@pytest.mark.parametrize(
    ("name", "layout"),
    in_ci(
        [
            *itertools.product(MODELS, ["weights", "data", "stages"]),
            *itertools.product(["qwen3_vl_moe"], ["three", "three stages", "replicas"]),
        ],
        ("qwen3_vl", "data"),
    ),
)
def test_on_several_ranks(name, layout, tmp_path):
    tiny = TinyVision(name, tmp_path)
    cases = cases_of(tiny, tiny.load(), CHATS)
    prompts = [
        {"prompt": text.replace("@", tiny.marker), "multi_modal_data": {"image": pictures}} for text, pictures in CHATS
    ]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=5)
    with LLM(tiny.folder, device="cpu", max_num_batched_tokens=100, **LAYOUTS[layout]) as llm:
        runs = list(map(oracle.as_run, llm.generate(prompts, params, use_tqdm=False)))
    assert [prompt for prompt, _, _ in runs] == [prompt for prompt, _, _ in cases]
    assert_exact(cases, runs)


def _edit_tensors(folder, change, only="vision_tower"):
    for path in folder.glob("*.safetensors"):
        tensors = {name: change(tensor) if only in name else tensor for name, tensor in load_file(path).items()}
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_qwen3_vls_experts_load_as_they_are_published(tmp_path):
    tiny = TinyVision("qwen3_vl_moe", tmp_path)
    _edit_tensors(tiny.folder, lambda tensor: tensor.mT.contiguous(), only=".experts.")
    oracle.assert_exact(tiny.load(), inprocess.greedy(tiny.folder, random_prompts(9), 3, device="cpu")[1])


def _edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": config["vision_config"] | changes}))


@pytest.mark.parametrize(
    ("damage", "options", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), {}, "preprocessor_config.json"),
        (lambda folder: _edit_tensors(folder, lambda _: None), {}, "lacks tensors of its vision tower"),
        (lambda folder: _edit_tensors(folder, lambda tensor: tensor[:1]), {}, "Wrong shape: vision_tower"),
        (lambda folder: _edit_config(folder, hidden_size="wide"), {}, "config.json"),
        (None, {"mm_processor_kwargs": {"colour": 2}}, "colour"),
        (None, {"language_model_only": True}, "--language-model-only"),
        (None, {"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt"),
    ],
)
def test_text_is_served_without_a_usable_tower(damage, options, reason, tmp_path):
    tiny = TinyVision("ministral3", tmp_path)
    if damage:
        damage(tiny.folder)
    runner, runs = inprocess.greedy(tiny.folder, random_prompts(9), 3, device="cpu", **options)
    assert reason in runner.plan.why_no_images
    assert (runner.encoder, list(runner.plan.operations)) == (None, runner.plan.step_specs)
    oracle.assert_exact(tiny.load(), runs)


@pytest.mark.parametrize(("spare", "sees"), [(0, False), (1, True)])
def test_a_tower_that_would_take_the_contexts_memory_is_given_up(spare, sees, tmp_path, monkeypatch):
    tiny = TinyVision("ministral3", tmp_path)

    def measure_ranks(plan, *arguments, original=memory.measure_ranks):
        (own,) = original(plan, *arguments)
        assert own.vision_bytes > sum(layer.nbytes for layer in plan.tower_layers) > 0
        return [own._replace(room=own.bytes_of(dict.fromkeys(own.block_bytes, 9 + spare)))]

    monkeypatch.setattr(memory, "measure_ranks", measure_ranks)
    rank = inprocess.start(tiny.folder, device="cpu", max_model_len=160)
    assert (rank.ready.why_no_images is None, bool(rank.runner.encoder), rank.ready.max_length) == (sees, sees, 160)
