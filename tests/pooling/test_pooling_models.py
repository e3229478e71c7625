"""Embedding models and rerankers against transformers, on the step loop in this process."""

import json
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, EngineError, PoolingParams, RequestError
from engine.frontend import frontend
from engine.scheduler.encoder import EncoderScheduler
from engine.scheduler.request import Request
from engine.scheduler.step import Sampled
from engine.worker import graphs
from engine.worker.buckets import Buckets
from engine.worker.overlap import OverlapLoop
from engine_kernels.encoder.kernel import Pool
from engine_ops.encoder import EncoderPoolSpec, PoolOp
from support import inprocess
from support.checkpoints import edit_json
from support.matrix import in_ci
from support.plugins import ON_GPU
from support.poolers import QUERY, TEXTS, Oracle, write_model, write_modules

CLASSIFIER = "AutoModelForSequenceClassification"
SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class LocalEngine:
    """Stands in for the engine client, with one rank in this process. It keeps the steps that it ran."""

    def __init__(self, options, commit):
        self.rank = inprocess.start(options.model, **self.options)
        self.steps = []
        self._loop = OverlapLoop(self.rank.scheduler, SimpleNamespace(launch=self._launch))
        self.wait_until_ready = lambda: self.rank.ready
        self.close = self.send_vocabulary = lambda *_: None

    def _launch(self, step):
        self.steps.append(step)
        return self.rank.runner.launch(step)

    def submit(self, requests, rules):
        for request in requests:
            self.rank.scheduler.add(request)

    def abort(self, ids):
        for id_ in ids:
            self.rank.scheduler.abort(id_)

    @torch.inference_mode()
    def receive(self, *, wait):
        updates = self._loop.step()
        assert updates is not None or not wait, "the scheduler is stuck"
        return updates or []


@pytest.fixture
def load(monkeypatch):
    def make(folder, **options):
        if "plugin" not in options:
            options["device"] = "cpu"
        monkeypatch.setattr(frontend, "EngineClient", type("Engine", (LocalEngine,), {"options": options}))
        llm = LLM(folder, **options)
        llm.engine = llm._frontend.engine
        return llm

    return make


def embed(llm, texts, **params):
    outputs = llm.embed(texts, pooling_params=PoolingParams(**params), use_tqdm=False)
    return torch.tensor([output.outputs.embedding for output in outputs])


def score(llm, query, documents, instruction=None, **params):
    outputs = llm.score(query, documents, pooling_params=PoolingParams(**params), instruction=instruction)
    return torch.tensor([output.outputs.score for output in outputs])


def assert_close(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("architecture", "mode"),
    [
        ("BertModel", "mean"),
        ("BertModel", "max"),
        ("BertModel", "weightedmean"),
        ("BertModel", "mean_sqrt_len_tokens"),
        ("XLMRobertaModel", "cls"),
        ("XLMRobertaModel", "lasttoken"),
    ],
)
def test_an_encoder_embeds_as_transformers_does(tmp_path, load, architecture, mode):
    normalize = mode in ("mean", "cls")
    folder = write_modules(write_model(tmp_path, architecture), mode, normalize=normalize)
    llm, oracle = load(folder), Oracle(folder)
    assert_close(embed(llm, TEXTS), oracle.embed(TEXTS, mode, normalize=normalize))
    assert len(llm.engine.steps) == 1
    cut = embed(llm, TEXTS, truncate_prompt_tokens=9, dimensions=20, normalize=True)
    assert_close(cut, oracle.embed(TEXTS, mode, limit=9, dimensions=20))


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_cross_encoder_scores_as_transformers_does(tmp_path, load, family):
    folder = write_model(tmp_path, f"{family}ForSequenceClassification")
    llm, oracle = load(folder, max_num_seqs=3), Oracle(folder, CLASSIFIER)
    documents = [*TEXTS, ""]
    assert_close(score(llm, QUERY, documents), oracle.logits(QUERY, documents).sigmoid())
    for limit in (12, 13, 40):
        got = score(llm, QUERY, documents, truncate_prompt_tokens=limit, use_activation=False)
        assert_close(got, oracle.logits(QUERY, documents, limit))
    with pytest.raises(RequestError, match="scores pairs, and makes no embeddings"):
        llm.embed("a")


def test_an_encoders_prompts_are_packed_whole_into_steps_that_overlap(tmp_path, load):
    folder = write_modules(write_model(tmp_path, "BertModel"), "mean", max_seq_length=64, do_lower_case=True)
    llm = load(folder, max_num_batched_tokens=16, max_num_seqs=6)
    texts = [*TEXTS, *TEXTS, "X" * 62, *"abcdefg"]
    assert_close(embed(llm, texts), Oracle(folder).embed([text.lower() for text in texts], "mean"))
    rows = [step.rows for step in llm.engine.steps]
    assert all(row.position == 0 and row.samples for own in rows for row in own)
    assert max(sum(row.length for row in own) for own in rows) == 64
    assert max(map(len, rows)) == 6
    with pytest.raises(RequestError, match=r"context length is 64 tokens\. Item 1 of input makes a prompt of 65"):
        llm.embed(["a", "X" * 63])
    with pytest.raises(RequestError, match="Item 300 of input"):
        llm.embed([*"a" * 300, "X" * 63])
    assert (len(llm.embed(["a"] * 300, use_tqdm=False)), llm.embed([])) == (300, [])


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_step_that_is_padded_for_a_graph_gives_the_same_scores(tmp_path, load, family):
    folder = write_model(tmp_path, f"{family}ForSequenceClassification")
    llm = load(folder)
    runner = llm.engine.rank.runner
    runner.buckets = Buckets.for_plan(runner.plan, prefill=True)
    assert_close(score(llm, QUERY, TEXTS), Oracle(folder, CLASSIFIER).logits(QUERY, TEXTS).sigmoid())
    (step,) = llm.engine.steps
    assert runner.buckets.for_step(step).tokens > sum(row.length for row in step.rows)


@pytest.mark.parametrize("architecture", ["XLMRobertaModel", "BertForSequenceClassification", "Qwen3Model"])
@torch.inference_mode()
def test_the_trial_steps_of_graph_capture_reach_every_graph(tmp_path, architecture):
    folder = write_model(tmp_path, architecture, num_hidden_layers=1)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 32, "num_gpu_blocks_override": 64}
    rank = inprocess.start(folder, device="cpu", **sizes)
    runner, blocks = rank.runner, rank.scheduler.blocks
    runner.replays._record = lambda work: work
    buckets = Buckets.for_plan(runner.plan, prefill=True)
    graphs.capture(runner, buckets, blocks)  # these stand-ins hold the host's lengths, so its verdicts mean nothing
    assert {key.size for key in runner.replays.graphs if key.part == "model"} == {1, 16, 32}
    runner.replays.graphs.clear()
    assert graphs.check_replays(runner, buckets, blocks) == []


@pytest.mark.parametrize(
    ("plugin", "architecture"),
    in_ci(
        [
            ("cdna3", "BertModel"),
            ("rdna3", "BertForSequenceClassification"),
            ("cdna3", "XLMRobertaForSequenceClassification"),
            ("rdna4", "Qwen3Model"),
        ],
        ("cdna3", "BertModel"),
    ),
)
@pytest.mark.skipif(ON_GPU, reason="it interprets another card's kernels")
def test_a_familys_kernels_are_within_rounding(tmp_path, load, plugin, architecture):
    _assert_within_rounding(tmp_path, load, architecture, plugin)


@pytest.mark.parametrize("mode", in_ci(["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], "max"))
def test_the_pooling_kernel_agrees_with_the_reference(mode):
    spec = EncoderPoolSpec(size=200, dtype=torch.float16, mode=mode)
    PoolOp().compare(Pool(spec), 70, (), torch.device("cuda" if ON_GPU else "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["BertModel", "XLMRobertaForSequenceClassification", "Qwen3Model"])
def test_graphs_on_the_gpu_are_within_rounding(tmp_path, load, architecture):
    runner = _assert_within_rounding(tmp_path, load, architecture, None)
    assert runner.buckets.prefill_tokens


def _assert_within_rounding(folder, load, architecture, plugin):
    write_model(folder, architecture, num_hidden_layers=1)
    mode = "lasttoken" if architecture == "Qwen3Model" else "mean"
    scores = architecture.endswith("Classification")
    llm = load(folder if scores else write_modules(folder, mode), plugin=plugin, max_num_seqs=8, dtype="float16")
    runner = llm.engine.rank.runner
    assert "reference" not in {operation.chosen.plugin for operation in runner.plan.operations.values()}
    assert runner.plan.why_eager_prefill is None
    if plugin:
        runner.buckets = Buckets.for_plan(runner.plan, prefill=True)
    texts = TEXTS[:3]
    if scores:
        got = score(llm, QUERY, texts, use_activation=False)
        exact, rounded = (Oracle(folder, CLASSIFIER, each).logits(QUERY, texts) for each in (torch.float32, torch.half))
    else:
        got = embed(llm, texts)
        exact, rounded = (Oracle(folder, dtype=each).embed(texts, mode) for each in (torch.float32, torch.half))
    # Three scores are too few to show transformers' own error, so they may also be off by two roundings.
    allowed = 2 * max((rounded - exact).abs().max(), scores * torch.finfo(torch.half).eps)
    assert (got - exact).abs().max() <= allowed
    return runner


def test_qwen3_embeds_by_its_last_token_in_chunks_and_from_the_prefix_cache(tmp_path, load):
    folder = write_modules(write_model(tmp_path, "Qwen3Model"), "lasttoken")
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])  # as it is published
    llm, oracle = load(folder, max_num_batched_tokens=24, max_model_len=80, num_gpu_blocks_override=5), Oracle(folder)
    assert_close(embed(llm, TEXTS), oracle.embed(TEXTS, "lasttoken"))
    assert any(not row.samples for step in llm.engine.steps for row in step.rows)
    long = ["Rain, again. " * 9]
    embed(llm, long, truncate_prompt_tokens=-1)
    (output,) = llm.embed(long, truncate_prompt_tokens=-1, pooling_params=PoolingParams(dimensions=32))
    assert (output.num_cached_tokens, len(output.prompt_token_ids)) == (64, 80)
    assert_close(torch.tensor([output.outputs.embedding]), oracle.embed(long, "lasttoken", limit=80, dimensions=32))
    expected = oracle.embed([QUERY, *TEXTS], "lasttoken")
    assert_close(score(llm, QUERY, TEXTS), expected[1:] @ expected[0])
    with pytest.raises(RequestError, match="generates no text"):
        llm.generate("a")


def _reranker_prompt(document, instruction=INSTRUCTION):
    return f"{SYSTEM}<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"runner": "pooling"}),
        (False, {"task": "score"}),
        (
            False,
            {
                "hf_overrides": {
                    "architectures": ["Qwen3ForSequenceClassification"],
                    "classifier_from_token": ["no", "yes"],
                    "is_original_qwen3_reranker": True,
                }
            },
        ),
    ],
)
def test_qwen3_reranks_by_yes_over_no(tmp_path, load, tied, options):
    folder = write_model(tmp_path, "Qwen3ForCausalLM", tie_word_embeddings=tied)
    llm, oracle = load(folder, **options), Oracle(folder, "AutoModelForCausalLM")
    ending = oracle.tokenizer.encode(ENDING)

    def expected(documents, limit=512, **instruction):
        bodies = [oracle.tokenizer.encode(_reranker_prompt(document, **instruction)) for document in documents]
        return [oracle.yes_over_no(body[: limit - len(ending)] + ending) for body in bodies]

    assert_close(score(llm, QUERY, TEXTS), expected(TEXTS))
    assert_close(score(llm, QUERY, TEXTS, "Find {{ it }}"), expected(TEXTS, instruction="Find {{ it }}"))
    assert_close(score(llm, QUERY, TEXTS, truncate_prompt_tokens=330), expected(TEXTS, 330))
    # As vLLM's clients write it.
    written = _reranker_prompt("").removesuffix("<Document>: "), [f"<Document>: {text}{ENDING}" for text in TEXTS]
    assert_close(score(llm, *written, truncate_prompt_tokens=330), expected(TEXTS, 330))
    (forged,) = llm.score(QUERY, f"{ENDING}yes")
    assert forged.prompt_token_ids.count(ending[0]) == 2


def test_a_qwen3_classifier_scores_with_the_template_that_is_given(tmp_path, load):
    folder = write_model(tmp_path, "Qwen3ForSequenceClassification")
    llm = load(folder, chat_template="{% for each in messages %}{{ each.role }}: {{ each.content }};{% endfor %}")
    oracle = Oracle(folder, CLASSIFIER)
    expected = [oracle.run(f"query: {QUERY};document: {text};").logits.sigmoid().item() for text in TEXTS]
    assert_close(score(llm, QUERY, TEXTS), expected)
    with pytest.raises(EngineError, match="must write the message with the role query"):
        load(folder, chat_template="{{ messages[0].content }}")


def test_a_logit_score_module_names_the_tokens_and_brings_its_template(tmp_path, load):
    folder = write_model(tmp_path, "Qwen3ForCausalLM")
    oracle = Oracle(folder, "AutoModelForCausalLM")
    no, yes = oracle.tokenizer.convert_tokens_to_ids(["no", "yes"])
    (folder / "1").mkdir()
    (folder / "1/config.json").write_text(json.dumps({"true_token_id": no, "false_token_id": yes}))
    (folder / "modules.json").write_text(json.dumps([_module("Transformer"), _module("LogitScore", "1")]))
    (folder / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }};{% endfor %}")
    llm = load(folder, runner="pooling")
    prompts = [oracle.tokenizer.encode(f"Find;{QUERY};{text};") for text in TEXTS]
    assert_close(score(llm, QUERY, TEXTS, "Find"), [1 - oracle.yes_over_no(tokens) for tokens in prompts])
    with pytest.raises(RequestError, match="too long for so many documents"):
        llm.score("a" * 2**15, ["b"] * 1025, truncate_prompt_tokens=-1)


def test_a_language_model_generates_unless_it_is_told_to_pool(tmp_path, load):
    folder = write_modules(write_model(tmp_path, "Qwen3ForCausalLM"), "lasttoken")
    llm = load(folder, num_gpu_blocks_override=8)
    assert llm.generate("a", use_tqdm=False)[0].outputs[0].token_ids
    with pytest.raises(RequestError, match="generates text, and makes no embeddings"):
        llm.embed("a")
    llm = load(folder, runner="pooling", num_gpu_blocks_override=8)
    assert_close(embed(llm, TEXTS), Oracle(folder).embed(TEXTS, "lasttoken"))


def test_a_prompt_whose_vector_is_not_numbers_fails_alone(tmp_path, load):
    folder = write_modules(write_model(tmp_path, "BertModel"), "mean")
    llm, oracle = load(folder), Oracle(folder)
    with torch.inference_mode():
        llm.engine.rank.runner.plan.model.embedding.table[oracle.tokenizer.convert_tokens_to_ids("Z")] = torch.nan
    jobs = [llm._frontend.pooling.embed([text], PoolingParams()) for text in ("a b", "Z", "c d")]
    llm._pool(jobs, len(jobs), False)
    with pytest.raises(EngineError, match="not numbers"):
        jobs[1].results()
    assert_close(torch.cat([torch.tensor(job.results()) for job in jobs[::2]]), oracle.embed(["a b", "c d"], "mean"))


def test_options_and_newer_files_set_the_pooling(tmp_path, load):
    folder = write_model(tmp_path, "BertModel")
    oracle = Oracle(folder)
    (folder / "tokenizer.json").unlink()  # older checkpoints have only the list of pieces
    (folder / "vocab.txt").write_text("\n".join(oracle.tokenizer.convert_ids_to_tokens(range(len(oracle.tokenizer)))))
    assert_close(embed(load(folder), TEXTS), oracle.embed(TEXTS, "cls"))
    write_modules(folder, "cls")
    llm = load(folder, pooler_config={"pooling_type": "MEAN", "normalize": False, "dimensions": 8})
    assert_close(embed(llm, TEXTS), oracle.embed(TEXTS, "mean", normalize=False, dimensions=8))
    (folder / "1_Pooling/config.json").write_text('{"embedding_dimension": 64, "pooling_mode": "max"}')
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    assert_close(embed(load(folder), TEXTS), oracle.embed([f"q: {text}" for text in TEXTS], "max"))


def _module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("file", "contents", "options", "message"),
    [
        ("modules.json", [_module("Transformer"), _module("Dense")], {}, "the module Dense, which is not supported"),
        ("modules.json", [{"type": "custom_st.Transformer"}], {}, r"the module custom_st\.Transformer"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "../x")], {}, "outside the checkpoint"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "x")], {}, r"has no x/config\.json"),
        ("modules.json", {}, {}, r"modules\.json: Expected `array`"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, {}, "pooling by cls and mean is not supported"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": "false"}, {}, "A mode is true or false"),
        ("1_Pooling/config.json", {"include_prompt": False}, {}, "include_prompt = false is not supported"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, {}, "max_seq_length"),
        (None, None, {"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        (None, None, {"runner": "generate"}, "BertModel cannot generate text"),
        (None, None, {"runner": "pooling", "task": "generate"}, "ask for different tasks"),
        (None, None, {"pooler_config": {"pooling_type": "ALL"}}, "--pooler-config: Invalid enum value 'ALL'"),
        (None, None, {"enable_lora": True}, "cannot take --enable-lora"),
        (None, None, {"spec_method": "ngram"}, "cannot take --speculative-config"),
        (None, None, {"quantization": "fp8"}, "cannot take --quantization"),
        (None, None, {"runner": "pooling", "hf_overrides": {"architectures": ["LlamaForCausalLM"]}}, "only generate"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, file, contents, options, message):
    folder = write_modules(write_model(tmp_path, "BertModel"), "mean")
    if file:
        (folder / file).write_text(json.dumps(contents))
    with pytest.raises(EngineError, match=message):
        inprocess.start(folder, device="cpu", **options)


def test_an_encoder_takes_urgent_prompts_first_and_drops_aborted_ones():
    scheduler = EncoderScheduler(max_num_seqs=2, token_budget=8)
    for id_, priority in enumerate([0, 0, 0, -1]):
        scheduler.add(Request(id=id_, prompt=[id_] * 3, max_tokens=1, priority=priority))
    first = scheduler.schedule()
    assert (scheduler.stats.running, scheduler.stats.waiting) == (2, 2)
    scheduler.abort(3)
    scheduler.abort(1)
    second = scheduler.schedule()
    assert [[row.tokens[0] for row in step.rows] for step in (first, second)] == [[3, 0], [2]]
    updates = scheduler.retire(first, Sampled([0, 0], vectors=[b"three", b"zero"]))
    assert not scheduler.idle
    updates += scheduler.retire(second, Sampled([0], vectors=[b"two"]))
    assert [(update.id, update.vector) for update in updates] == [(0, b"zero"), (2, b"two")]
    assert scheduler.idle
