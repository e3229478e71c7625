"""The routes for embeddings and scores, on a real server."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from engine import LLM, EngineError
from support import checking
from support.checkpoints import edit_json
from support.poolers import QUERY, TEXTS, Oracle, write_model, write_modules
from support.servers import serve

CLASSIFIER = "AutoModelForSequenceClassification"
SENTENCES = ["The cat sat on the mat.", "Café prices in Zürich rose 4%!", "", "Dogs bark. " * 30]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_modules(write_model(tmp_path_factory.mktemp("bert"), "BertModel"), "mean")


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--device", "cpu", "--runner", "pooling") as started:
        yield started


def assert_close(got, expected, tolerance=2e-5):
    torch.testing.assert_close(torch.tensor(got), expected, atol=tolerance, rtol=0)


def embeddings(server, given, **settings):
    return [each.embedding for each in server.client.embeddings.create(model="model", input=given, **settings).data]


def test_the_openai_client_gets_embeddings(server, folder):
    oracle = Oracle(folder)
    expected, tokens = oracle.embed(TEXTS, "mean"), oracle.tokenizer(TEXTS).input_ids
    answer = server.client.embeddings.create(model="model", input=TEXTS)  # it asks for base64
    assert_close([each.embedding for each in answer.data], expected)
    assert [(each.index, each.object) for each in answer.data] == [(index, "embedding") for index in range(5)]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, tokens))
    assert_close(embeddings(server, TEXTS[1], encoding_format="float"), expected[1:2])
    assert_close(embeddings(server, tokens), expected)
    assert_close(embeddings(server, tokens[1]), expected[1:2])
    cut = embeddings(server, TEXTS, dimensions=16, extra_body={"truncate_prompt_tokens": 6})
    assert_close(cut, oracle.embed(TEXTS, "mean", dimensions=16, limit=6))
    narrow = {"embed_dtype": "float16", "endianness": "big"}
    (text,) = embeddings(server, TEXTS[1], encoding_format="base64", extra_body=narrow)
    assert_close(np.frombuffer(base64.b64decode(text), ">f2").tolist(), expected[1], 2**-11)
    assert server.metrics()["generation_tokens_total"] == 0


def test_rerank_and_score_have_vllms_shapes(server, folder):
    vectors = Oracle(folder).embed([QUERY, *TEXTS], "mean")
    expected = vectors[1:] @ vectors[0]
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        answer = server.http.post(route, json={"query": QUERY, "documents": TEXTS, "top_n": 3}).json()
        best = expected.topk(3)
        assert answer.keys() == {"id", "model", "usage", "results"}
        assert [(each["index"], each["document"]) for each in answer["results"]] == [
            (index, {"text": TEXTS[index]}) for index in best.indices.tolist()
        ]
        assert_close([each["relevance_score"] for each in answer["results"]], best.values)
    for route, body in (
        ("/score", {"text_1": QUERY, "text_2": TEXTS}),
        ("/v1/score", {"queries": [QUERY] * 5, "documents": TEXTS}),
    ):
        data = server.http.post(route, json=body).json()["data"]
        assert [(each["index"], each["object"]) for each in data] == [(index, "score") for index in range(5)]
        assert_close([each["score"] for each in data], expected)


def test_bad_input_gets_its_cause_and_costs_no_other_request(server, folder):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}
    cases = [
        ("/v1/embeddings", {"input": []}, "input has 0 items"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "input has 4097 items"),
        ("/v1/embeddings", {"input": [[5], []]}, "Item 1 of input is empty"),
        ("/v1/embeddings", {"input": [5, 10**30]}, "not in the vocabulary"),
        ("/v1/embeddings", {"input": [[-1]]}, "not in the vocabulary"),
        ("/v1/embeddings", {"input": ["a", 5]}, "input"),
        ("/v1/embeddings", {"input": "a " * 200}, "context length is 130"),
        ("/v1/embeddings", {"input": "a " * 10**6}, "far more than 130 tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "Ask for at most 64"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "positive integer"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 131}, "more than this model's context"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "`truncation_side` is not supported"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "priority": 2**63}, "fits 64 bits"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "2 queries and 1 documents"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "takes no instruction"),
        ("/v1/completions", {"prompt": "a"}, "generates no text"),
        ("/v1/chat/completions", chat, "generates no text"),
        ("/v1/messages", chat | {"model": "model"}, "generates no text"),
        ("/v1/responses", {"input": "a"}, "generates no text"),
    ]
    expected = Oracle(folder).embed(TEXTS, "mean")
    with ThreadPoolExecutor(1) as beside:
        for route, body, message in cases:
            other = beside.submit(embeddings, server, TEXTS)
            answer = server.http.post(route, json=body)
            assert answer.status_code == 400, answer.text
            assert message in answer.json()["error"]["message"]
            assert_close(other.result(), expected)
    assert server.http.post("/v1/embeddings", json={"input": "a", "model": "other"}).status_code == 404


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("architecture", "options", "tolerance"),
    [
        ("BertForSequenceClassification", {"tensor_parallel_size": 2}, 2e-5),
        ("XLMRobertaModel", {"tensor_parallel_size": 2, "dtype": "float16"}, 2**-9),
        ("BertModel", {"data_parallel_size": 2}, 2e-5),
        ("Qwen3Model", {"tensor_parallel_size": 2}, 2e-5),
    ],
)
def test_two_ranks_give_the_same_results(tmp_path, architecture, options, tolerance):
    write_model(tmp_path, architecture)
    with LLM(tmp_path, device="cpu", **options) as llm:
        if architecture.endswith("Classification"):
            got = [each.outputs.score for each in llm.score(QUERY, TEXTS)]
            expected = Oracle(tmp_path, CLASSIFIER).logits(QUERY, TEXTS).sigmoid()
        else:
            got = [each.outputs.embedding for each in llm.embed(TEXTS)]
            expected = Oracle(tmp_path).embed(TEXTS, "lasttoken" if architecture == "Qwen3Model" else "cls")
    assert_close(got, expected, tolerance)


@pytest.mark.matrix
def test_a_pooling_model_sleeps_and_wakes(tmp_path):
    folder = write_modules(write_model(tmp_path, "Qwen3Model"), "lasttoken")
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    with LLM(folder, device="cpu", tensor_parallel_size=2, num_gpu_blocks_override=32) as llm:
        llm.sleep(2)
        with pytest.raises(EngineError, match="asleep"):
            llm.embed(TEXTS)
        llm.wake_up()
        assert_close([each.outputs.embedding for each in llm.embed(TEXTS)], Oracle(folder).embed(TEXTS, "lasttoken"))


@pytest.mark.matrix
def test_all_minilm_on_its_real_weights():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serve(name, "--device", "cpu") as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 256
        assert_close(embeddings(server, SENTENCES), Oracle(name).embed(SENTENCES, "mean"))


@pytest.mark.matrix
def test_ms_marco_minilm_on_its_real_weights():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with serve(name, "--device", "cpu") as server:
        data = server.http.post("/score", json={"text_1": QUERY, "text_2": SENTENCES}).json()["data"]
    # Its config.json asks for no sigmoid.
    assert_close([each["score"] for each in data], Oracle(name, CLASSIFIER).logits(QUERY, SENTENCES), 1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize(("card", "plugin"), [("MI300X", "cdna3"), ("W7900", "rdna3")])
def test_bert_base_compiles_without_spills(tmp_path, card, plugin):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    folder = checking.model_folder(tmp_path, {"architectures": ["BertModel"], "vocab_size": 30522, **sizes})
    findings = checking.check(write_modules(folder, "mean"), card)
    checking.assert_sound(findings, plugin)
    assert {"attention", "pool"} <= {each["name"] for each in findings["kernels"]}
    assert findings["dtype"] == "float16"
