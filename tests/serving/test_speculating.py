"""Speculative decoding as its users start it: through `LLM` and the server, on ranks, and on the families' kernels."""

import functools
import json
import re

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.scheduler.step import Sampling
from support import oracle
from support.checkpoints import SMOLLM, random_prompts
from support.drafting import WRONG_AT, Bench
from support.matrix import in_ci
from support.mixed import assert_prompt_logprobs, check_mixed_batch
from support.plugins import FAMILIES, ON_GPU, SLOW_ON_CPU, install
from support.predictors import Predicting
from support.servers import serve

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
CODE = '''def total_price(items, tax_rate):
    """Adds up the prices of the items, with tax."""
    total = 0
    for item in items:
        total += item.price * item.quantity
    return total * (1 + tax_rate)
'''


def test_smollm_copies_and_edits_at_more_than_one_and_a_half_tokens_a_step():
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3})
    prompt = f"# Before\n{CODE}\n# After renaming total_price to order_cost\ndef order_cost("
    request = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 80, "stop": "\n\n", "logprobs": 0}
    with serve(SMOLLM, "--device", "cpu", "--dtype", "float32", "--speculative-config", config) as server:
        chunks = list(server.client.completions.create(**request, stream=True))
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        counts = {sample.name: sample.value for family in families for sample in family.samples}
    assert "".join(chunk.choices[0].text for chunk in chunks) == CODE.partition("(")[2].rstrip()
    drafts, drafted, accepted = (
        counts[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    tokens = counts["vllm:generation_tokens_total"]
    print(f"{tokens} tokens in {tokens - accepted} steps; {accepted} of {drafted} drafts accepted")
    assert accepted <= drafted <= 4 * drafts
    assert tokens / (tokens - accepted) > 1.5


WATCHING = """
    import sys
    from engine.scheduler.scheduler import Scheduler

    api_version = 1

    def retire(scheduler, step, sampled, original=Scheduler.retire):
        if step.guided and step.prompt_logprobs and 3 in sampled.accepted:
            print("accepted three drafts beside a prompt", file=sys.stderr, flush=True)
        return original(scheduler, step, sampled)

    Scheduler.retire = retire
"""


@pytest.mark.parametrize("layout", in_ci([{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], {}), ids=str)
def test_grammars_biases_and_stop_strings(tiny, layout, tmp_path, monkeypatch, capfd):
    install(tmp_path, "watching", WATCHING)
    monkeypatch.syspath_prepend(tmp_path)
    model, options = oracle.load(tiny), {"num_gpu_blocks_override": 12, "max_num_seqs": 4} | layout
    with LLM(tiny, device="cpu", speculative_config=NGRAM, **options) as llm:
        check_mixed_batch(llm, model)
        before, form = llm._frontend.stats, StructuredOutputsParams(regex=r"(abcd[0-9]){12}!")
        params = functools.partial(SamplingParams, seed=1, max_tokens=99, structured_outputs=form)
        (whole,) = llm.generate("Go", params())[0].outputs
        assert llm._frontend.stats.accepted_tokens > before.accepted_tokens + 10
        (cut,) = llm.generate("Go", params(stop=whole.text[20:37]))[0].outputs
        capfd.readouterr()
        prompts = [{"prompt_token_ids": each} for each in random_prompts(*[5] * 60)]
        scoring = [SamplingParams(max_tokens=1 + index % 2, prompt_logprobs=2) for index in range(len(prompts))]
        beside, *scored = llm.generate(["Go", *prompts], [params(logprobs=3), *scoring], use_tqdm=False)
    assert capfd.readouterr().err.count("accepted three drafts beside a prompt") > 4
    assert beside.outputs[0].token_ids == whole.token_ids
    assert oracle.errors(model, [oracle.as_run(beside)]).max() <= 2e-4
    for each in scored:
        assert_prompt_logprobs(model, each, 2)
    assert re.fullmatch(form.regex, whole.text)
    assert (cut.text, cut.token_ids) == (whole.text[:20], whole.token_ids[:37])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("method", "layout"), [("mtp", {"tensor_parallel_size": 2}), ("ngram", {"pipeline_parallel_size": 2})], ids=str
)
def test_a_hybrid_on_several_ranks(method, layout, tmp_path):
    """Random weights draft badly. But when the noise decides, or there are only two tokens to choose from, some hit."""
    tiny, prompts = Predicting("qwen3_next", tmp_path), [{"prompt_token_ids": each} for each in random_prompts(3, 20)]
    config = NGRAM if method == "ngram" else {"method": "mtp", "num_speculative_tokens": 2}
    bias = {7: 100, 8: 100} if method == "ngram" else None
    params = SamplingParams(temperature=6, seed=0, max_tokens=30, ignore_eos=True, logprobs=3, logit_bias=bias)
    with LLM(tiny.folder, device="cpu", skip_tokenizer_init=True, speculative_config=config, **layout) as llm:
        runs, stats = list(map(oracle.as_run, llm.generate(prompts, params))), llm._frontend.stats
    assert 5 < stats.accepted_tokens < stats.draft_tokens
    assert oracle.errors(tiny.load(), runs).max() <= 2e-4


def test_a_kernel_that_cannot_verify_keeps_only_the_other_phases(tiny, tmp_path, monkeypatch):
    source = """
        from engine.plugin import PagedAttentionKernel, hookimpl

        api_version = 1

        class Old(PagedAttentionKernel):
            name, priority = "old", 500

            def __call__(self, qkv, weights, cache, batch):
                raise NotImplementedError

        @hookimpl
        def engine_attention(target, spec, layout):
            return Old(spec, layout)
    """
    install(tmp_path, "third", source)
    monkeypatch.syspath_prepend(tmp_path)
    plan = Bench(tiny, "ngram", 2, device="cpu", num_gpu_blocks_override=4).runner.plan
    (attention,) = (each for each in plan.operations.values() if "heads" in each.describe())
    chosen = {phase: candidate.plugin for phase, candidate in attention.assignment.items()}
    assert chosen == {"prefill": "third", "decode": "third", "verify": "reference"}
    assert "does not verify drafts" in attention.refusals[0].reason


@pytest.mark.parametrize("model", ["qwen3_next", pytest.param("deepseek_v3", marks=SLOW_ON_CPU)])
@pytest.mark.parametrize("name", FAMILIES if ON_GPU else ["cdna3"])
@pytest.mark.filterwarnings("ignore:overflow encountered")  # padding rows hold whatever was in memory
def test_a_familys_kernels(name, model, tmp_path):
    """Interpreted, or on the GPU with graphs. In fp32, so that every token and every draft can be judged."""
    tiny = Predicting(model, tmp_path)
    prompts, tokens = (random_prompts(1, 9, 33, 70, 150), 24) if ON_GPU else (random_prompts(3), 6)
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 8, "num_gpu_blocks_override": 160, "max_model_len": 200}
    plain = Bench(tiny.folder, device="cpu", **options).run(prompts, tokens)
    bench, drafter = Bench(tiny.folder, "mtp", 3, plugin=name, dtype="float32", **options), tiny.drafter()
    assert bool(bench.runner.replays.graphs) == ON_GPU
    for accepted in WRONG_AT if ON_GPU else ["some"]:
        bench.dictate(plain, accepted)
        oracle.assert_exact(tiny.load(), bench.run(prompts, tokens))
        bench.assert_accepted(accepted)
    for text, start, drafts, logits in bench.proposals[:: 7 if ON_GPU else 1]:
        torch.testing.assert_close(logits, drafter(text[:start], drafts)[-1], atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_rows_move_on_without_the_host(method, tmp_path):
    """Left to itself, the loop never waits for the step in flight. `test_a_familys_kernels` does, to see the drafts."""
    tiny, prompts = Predicting("qwen3_next", tmp_path), random_prompts(*range(1, 60, 4))
    options = {"max_num_batched_tokens": 32, "max_num_seqs": 7, "num_gpu_blocks_override": 24, "max_model_len": 200}
    bias = {7: 100.0, 8: 100.0} if method == "ngram" else None
    samplings = [Sampling(temperature=6, seed=seed, logprobs=3, logit_bias=bias) for seed in range(len(prompts))]
    plain = Bench(tiny.folder, device="cpu", **options).run(prompts, 40, samplings)
    bench = Bench(tiny.folder, method, 3, dtype="float32", **options)
    bench.proposals = None
    bench.dictate(plain, "some")
    runs = bench.run(prompts, 40, samplings)
    bench.assert_accepted("some")
    assert [reply for _, reply, _ in runs] == [reply for _, reply, _ in plain]
    assert oracle.errors(tiny.load(), runs).max() <= 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["qwen3", "qwen3_next", "deepseek_v3_fp8"])
def test_nothing_compiles_under_traffic(model, tiny, tmp_path, monkeypatch, capfd):
    """It needs the GPU to itself: if start-up finds verifying slow, nothing is drafted."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    dense = model == "qwen3"
    folder = tiny if dense else Predicting(model, tmp_path).folder
    config = NGRAM if dense else {"method": "mtp", "num_speculative_tokens": 3}
    sizes = {"num_gpu_blocks_override": 60, "max_num_seqs": 7, "max_num_batched_tokens": 32}
    with LLM(folder, dtype="float16", speculative_config=config, skip_tokenizer_init=not dense, **sizes) as llm:
        compiled = set(cache.glob("*/*.ttir"))
        params = SamplingParams(temperature=6, max_tokens=20, ignore_eos=True, presence_penalty=0.1, logprobs=1)
        for count in (1, 2, 5, 20):
            llm.generate([{"prompt_token_ids": each * 2} for each in random_prompts(*range(1, count + 1))], params)
        for _ in range(3 * dense):
            check_mixed_batch(llm, oracle.load(tiny), tolerance=0.05)
        assert llm._frontend.stats.drafts
    assert set(cache.glob("*/*.ttir")) == compiled
    log = capfd.readouterr().err
    assert "Captured" in log
    assert "FAILED" not in log
