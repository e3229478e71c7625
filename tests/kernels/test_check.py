"""`engine check`, with the flags of five reported failures. Nothing here runs on an AMD card."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from support import published, towers
from support.checking import assert_sound, check, instructions, model_folder, run
from support.matrix import in_ci
from support.plugins import install
from support.tiny import Tiny

TESTS = Path(__file__).parents[1]
GIB = 2**30
SMALL = published.QWEN3_8B | {"num_hidden_layers": 1}
FEW_KERNELS = ("--max-num-batched-tokens", 1)
KIMI = """--served-model-name kimi --trust-remote-code --tensor-parallel-size 8 --mm-encoder-tp-mode data
    --max-model-len 262144 --gpu-memory-utilization 0.6 --port 8003 --host 0.0.0.0 --tool-call-parser kimi_k2
    --enable-auto-tool-choice --reasoning-parser kimi_k2 --kv-cache-dtype fp8"""
QWEN = """--gpu-memory-utilization 0.9 --max-model-len 32768 --port 8000 --max-num-seqs 16 -tp 2
    --attention-backend TRITON_ATTN --served-model-name test"""
MISTRAL = """--max-model-len 32768 --gpu-memory-utilization 0.90 --port 8000 --trust-remote-code --enable-prefix-caching
    --enable-chunked-prefill --max-num-seqs 128 --max-num-batched-tokens 8192 --swap-space 8 --enable-auto-tool-choice
    --tool-call-parser mistral"""
R1 = "--host 0.0.0.0 --port 30001 --trust-remote-code --tensor-parallel-size 8 --max-model-len 65536"
TOWERS = {"KimiK25ForConditionalGeneration": "Kimi-K2.7", "Mistral3ForConditionalGeneration": "Mistral-Small-4"}
BF16, FNUZ = "v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_fp8_fp8"


def scenario(name, *values, slow=False):
    return pytest.param(*values, id=name, marks=[pytest.mark.matrix] * slow)


@pytest.mark.parametrize(
    ("config", "card", "plugin", "flags", "wanted"),
    [
        scenario("1", published.KIMI_K27, "mi308x", "cdna3", KIMI, {"grouped": BF16, "decode_latent": BF16}),
        scenario(
            "2",
            published.QWEN3_NEXT,
            "mi210",
            "cdna2",
            "-tp 4 --enforce-eager",
            {"grouped": "16x16x16bf16_1k"},
            slow=True,
        ),
        scenario(
            "3", published.QWEN3_8B, "v620", "rdna2", QWEN, {"matvec": "v_dot2_f32_f16", "decode": "v_dot2c"}, slow=True
        ),
        scenario("4", published.MISTRAL_SMALL_4, "mi325x", "cdna3", f"-tp 2 {MISTRAL}", {"grouped": FNUZ}, slow=True),
        scenario(
            "4 alone", published.MISTRAL_SMALL_4, "mi325x", "cdna3", f"-tp 1 {MISTRAL}", {"grouped": FNUZ}, slow=True
        ),
        scenario(
            "5", published.DEEPSEEK_R1, "mi300x", "cdna3", R1, {"grouped": FNUZ, "prefill_latent": BF16}, slow=True
        ),
    ],
)
def test_scenario(tmp_path, config, card, plugin, flags, wanted, record_property):
    began, empty = time.monotonic(), {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    tower, settings = towers.PUBLISHED.get(TOWERS.get(config["architectures"][0]), ({}, None))
    folder = model_folder(tmp_path, tower | config)
    if settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    findings = check(folder, card, *flags.split(), env=empty)
    record_property("seconds", round(time.monotonic() - began))
    assert_sound(findings, plugin)
    assert bool(findings["vision_bytes_per_gpu"]) == bool(tower), findings["why_no_images"]
    assert findings["dtype"] == ("float16" if plugin == "rdna2" else "bfloat16")
    for kernel, instruction in wanted.items():
        assert all(instruction in each for each in instructions(findings, kernel)), kernel


@pytest.mark.matrix
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("card", ["mi210", "mi300x", "mi355x", "v620"])
@pytest.mark.parametrize(
    ("config", "method", "kernels"),
    [
        pytest.param(SMALL, "ngram", {"verify"}, id="Qwen3"),
        pytest.param(published.QWEN3_NEXT | {"num_hidden_layers": 1}, "mtp", {"verify", "verify_delta"}, id="Next"),
        pytest.param(published.DEEPSEEK_R1 | {"num_hidden_layers": 4}, "mtp", {"decode_latent"}, id="R1"),
    ],
)
def test_drafts(tmp_path, config, method, kernels, card, cache):
    flags = ("-tp", 1 if method == "ngram" else 8, "--kv-cache-dtype", cache, "--max-num-batched-tokens", 16)
    findings = check(model_folder(tmp_path, config), card, *flags, "--spec-method", method, "--spec-tokens", 3)
    assert_sound(findings, findings["plugin"])
    assert kernels <= {each["name"] for each in findings["kernels"]}


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
def test_cdna4_uses_its_wide_and_scaled_instructions(tmp_path):
    mxfp4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
    quark = {"quant_method": "quark", "global_quant_config": {"weight": mxfp4, "input_tensors": mxfp4}}
    config = published.QWEN3_30B | {"quantization_config": quark | {"exclude": ["lm_head"]}, "num_hidden_layers": 1}
    findings = check(
        model_folder(tmp_path, config), "mi355x", "--max-num-batched-tokens", 16, "--kv-cache-dtype", "fp8"
    )
    assert_sound(findings, "cdna4")
    assert set(instructions(findings, "grouped")) == {"v_mfma_scale_f32_16x16x128_f8f6f4"}
    assert instructions(findings, "decode") == ["v_mfma_f32_16x16x32_bf16"]


def serve_on_mocked_hip(arch, units, env, **options):
    done = run(TESTS / "support" / "mocked_hip.py", arch, units, json.dumps(options), env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize("tokens", in_ci([64, 8192], 64))
def test_scenario_3s_layers_leave_nothing_to_compile(tmp_path, tokens):
    # Scenario 3's share of a layer, with a vocabulary that the CPU's reference can afford.
    share = {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 6144, "vocab_size": 2048}
    folder, env = model_folder(tmp_path, SMALL | share), {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    flags = ("--max-num-seqs", 16, "--max-num-batched-tokens", tokens)
    findings = check(folder, "V620", *flags, "--dump", tmp_path / "dump", env=env)
    assert_sound(findings, "rdna2")
    assembly = {each["file"]: (tmp_path / "dump" / each["file"]).read_text() for each in findings["kernels"]}
    assert sorted(assembly) == sorted(path.name for path in (tmp_path / "dump").glob("*.s"))
    for each in findings["kernels"]:
        assert "gfx1030" in assembly[each["file"]]
        assert f".vgpr_count:     {each['registers']}\n" in assembly[each["file"]]
        if each["name"] in ("matvec", "matmul", "decode", "prefill"):
            assert re.search(r"v_dot2c?_f32_f16", assembly[each["file"]])
            assert "_load_dwordx4" in assembly[each["file"]]

    # The pool is over 2 GiB here, and under it in the next test.
    options = {"model": str(folder), "load_format": "dummy", "max_num_seqs": 16, "kv_cache_memory_bytes": 3 * GIB}
    served = serve_on_mocked_hip("gfx1030", 72, env, max_num_batched_tokens=tokens, **options)
    assert served["compiled"] == []
    assert served["launches"] > served["hits"] >= len(findings["kernels"]) - 1


@pytest.mark.matrix
@pytest.mark.parametrize("model", ["deepseek_v3_fp8", "qwen3_next_fp8"])
def test_a_checkpoint_on_mi308x_leaves_nothing_to_compile(tmp_path, model):
    folder, env = Tiny(model, tmp_path).folder, {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 8, "num_gpu_blocks_override": 99}
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert_sound(check(folder, "mi308x", "--skip-tokenizer-init", *flags, env=env), "cdna3")
    served = serve_on_mocked_hip("gfx942", 80, env, model=str(folder), **options)
    assert served["compiled"] == []
    assert served["hits"] > 20


@pytest.mark.matrix
def test_the_launches_of_a_decode_step_are_counted(tmp_path):
    def launches(layers):
        folder = model_folder(tmp_path, published.QWEN3_8B | {"num_hidden_layers": layers})
        return check(folder, "mi300x", "--max-num-batched-tokens", 1)["decode_launches"]

    one, three = launches(1), launches(3)
    assert one.keys() == {"1"}
    assert three["1"] - one["1"] == 2 * 6  # four GEMVs, attention and its merge


@pytest.mark.matrix
def test_a_block_of_r1_takes_few_launches(tmp_path):
    def launches(layers):
        folder = model_folder(tmp_path, published.DEEPSEEK_R1 | {"num_hidden_layers": layers})
        return check(folder, "mi300x", "-tp", 8, "--max-num-batched-tokens", 16)["decode_launches"]

    fewer, more = launches(4), launches(5)
    reduces = 2  # each is also the all-reduce, where the ranks reach each other's memory
    assert {requests: more[requests] - fewer[requests] - reduces for requests in more} == {"1": 10, "16": 14}


@pytest.mark.parametrize("name", in_ci(list(towers.MODELS), "smolvlm"))
def test_a_tower_is_compiled_and_counted(name, tmp_path):
    folder = towers.TinyVision(name, tmp_path).folder
    flags = (*FEW_KERNELS, "--max-model-len", 512)
    findings = check(folder, "mi300x", *flags)
    assert_sound(findings, "cdna3")
    assert findings["why_no_images"] is None and findings["vision_bytes_per_gpu"] > 0
    assert any(each["operation"].startswith("encoder attention") for each in findings["kernels"])


def test_figures_and_advice_when_it_does_not_fit(tmp_path):
    folder = model_folder(tmp_path, published.QWEN3_8B)
    findings = check(folder, "Radeon RX 6900 XT")
    assert (findings["ok"], findings["kernels"]) == (False, [])
    assert findings["nearest"] == ["--quantization fp8", "--tensor-parallel-size 2"]
    assert findings["weight_bytes_per_gpu"] == 2 * 8_190_735_360  # the published number of parameters
    assert findings["ceiling_tokens_per_second"] == pytest.approx(512 / 15.1, rel=0.01)

    done = run(
        "-m", "engine", "check", folder, "--gpu", "v620", "--max-model-len", 40960, "--gpu-memory-utilization", 0.72
    )
    assert done.returncode == 1
    advice = done.stdout.partition("It fits with any one of:")[2].split("\n")[1:-1]
    assert [line.split()[0] for line in advice] == [
        *("--gpu-memory-utilization", "--kv-cache-dtype", "--max-model-len", "--quantization"),
        *("--tensor-parallel-size", "an"),
    ]
    assert advice[-2:] == ["  --tensor-parallel-size 2 (2 GPUs)", "  an FP8 checkpoint of this model"]
    tokens = int(re.search(r"([\d,]+) tokens\n", done.stdout)[1].replace(",", ""))
    assert tokens - 1024 < int(advice[2].split()[1]) <= tokens < (0.72 * 30 * GIB - 2 * 8.19e9) / (36 * 8 * 128 * 4)


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (("--gpu", "mi400"), {}, "mi210, mi250, mi250x, mi300x"),
        (("--gpu", "mi210"), {"TRITON_INTERPRET": "1"}, "Unset it"),
        (("--gpu", "mi210", "--dump", os.devnull), {}, "another folder"),
    ],
)
def test_mistakes(tmp_path, flags, env, message):
    done = run("-m", "engine", "check", model_folder(tmp_path, SMALL), *flags, env=env)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.usefixtures("one_core")
def test_kernels_that_would_fail_on_the_card_are_named_as_fallbacks(tmp_path):
    source = """
        import dataclasses, os
        import msgspec
        from engine.plugin import SamplingKernel, hookimpl
        from engine_cdna3 import plugin as cdna3
        from engine_kernels import DecodeTile, TritonPlugin

        class Aborting(SamplingKernel):
            name = "aborting"

            def __call__(self, logits, batch):
                os.abort()

        api_version = 1
        card = msgspec.structs.replace(cdna3.family.cards[0], name="Small", lds_bytes=6000)
        small = TritonPlugin(msgspec.structs.replace(cdna3.family, cards=(card,), priority=200), cdna3.tiles)
        for name in ("family", "toolchain", "kv_layout", "attention", "quantization"):
            globals()[f"engine_{name}"] = getattr(small, f"engine_{name}")
        engine_sampling = hookimpl(lambda target, spec: Aborting(spec))
    """
    findings = check(model_folder(tmp_path, SMALL), "small", *FEW_KERNELS, env=install(tmp_path, "third", source))
    attention, sampling = findings["fallbacks"]
    assert re.search(r"not third/attention.*decode needs \d+ bytes of LDS, and the chip has 6000", attention)
    assert "not third/aborting: the compiler crashed (Aborted)" in sampling
    assert findings["ok"]
    assert "matvec" in {each["name"] for each in findings["kernels"]}


@pytest.mark.matrix
@pytest.mark.usefixtures("one_core")
def test_a_mistake_inside_a_helper_is_given_as_the_reason(tmp_path):
    source = """
        import triton
        import triton.language as tl
        from engine.plugin import SamplingKernel, hookimpl
        from engine_kernels import launch

        @triton.jit
        def helper(logits):
            return tl.load(logits + tl.arange(0, 3))

        @triton.jit
        def outer(logits):
            helper(logits)

        class Mistaken(SamplingKernel):
            name, priority = "mistaken", 500

            def __call__(self, logits, batch):
                launch(outer, (1,), logits)

        api_version = 1
        engine_sampling = hookimpl(lambda target, spec: Mistaken(spec))
    """
    folder, env = model_folder(tmp_path, SMALL), install(tmp_path, "third", source)
    done = run("-m", "engine", "check", folder, "--gpu", "mi300x", *FEW_KERNELS, env=env)
    assert re.search("not third/mistaken: it raised CompilationError: .*power of 2", done.stdout)
    # The family's sampler takes over, and the summary still says that the first choice failed.
    assert "SLOW, on cdna3/sampling: sampling" in done.stdout
    assert "OK, but 1 of " in done.stdout
