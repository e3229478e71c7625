"""Adapters through `LLM`, on several ranks, and through the server with OpenAI's client."""

import json
import shutil
from unittest import mock

import openai
import pytest

from engine import LLM, EngineError, LoRARequest, RequestError, SamplingParams
from engine.config.options import ServerOptions, parse_options
from engine.frontend.adapters import Adapter, Adapters
from engine.model.lora.reader import AdapterWeights
from engine.scheduler.request import Request
from engine.server.app import make_app
from engine.worker.calls import LoadAdapter, UnloadAdapters
from support import oracle
from support.adapters import assert_each_exact
from support.checkpoints import edit_json, random_prompts
from support.matrix import in_ci
from support.servers import run_engine, serve

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=10)
SMALL = {"device": "cpu", "max_num_seqs": 8, "num_gpu_blocks_override": 64}
FLAGS = ["--device", "cpu", "--max-num-seqs", 8, "--num-gpu-blocks-override", 64]
_LAYOUTS = {
    "tp2": {"tensor_parallel_size": 2},
    "tp3": {"tensor_parallel_size": 3},
    "pp2": {"pipeline_parallel_size": 2},
    "tp2, pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "dp2": {"data_parallel_size": 2},
    "tp2, interpreted": {
        "tensor_parallel_size": 2,
        "plugin": "cdna3",
        "dtype": "float32",
        "max_num_batched_tokens": 16,
    },
}


def generate(llm, requests):
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(*range(3, 3 + 4 * len(requests), 4))]
    return list(map(oracle.as_run, llm.generate(prompts, GREEDY, use_tqdm=False, lora_request=requests)))


@pytest.mark.parametrize("layout", in_ci(list(_LAYOUTS), "tp2"))
def test_llm(layout, tiny, adapters, judges, tmp_path):
    requests = {None: None} | {name: LoRARequest(name, 1, folder) for name, folder in adapters.items()}
    with LLM(tiny, enable_lora=True, max_loras=2, max_cpu_loras=2, **SMALL | _LAYOUTS[layout]) as llm:
        names = ["all", "some", None, "other", "all"]
        for _ in range(2):  # the second time, one has left host memory
            assert_each_exact(judges, names, generate(llm, [requests[name] for name in names]))
        chat = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, use_tqdm=False, lora_request=requests["some"])
        assert_each_exact(judges, ["some"], [oracle.as_run(chat[0])])

        folder = shutil.copytree(adapters["all"], tmp_path / "changing")
        assert_each_exact(judges, ["all"], generate(llm, [LoRARequest("changing", 2, folder)]))
        shutil.copytree(adapters["some"], folder, dirs_exist_ok=True)
        assert_each_exact(judges, ["all"], generate(llm, [LoRARequest("changing", 2, folder)]))
        generate(llm, [requests["some"], requests["other"]])
        with pytest.raises(RequestError, match="files have changed"):
            generate(llm, [None, LoRARequest("changing", 2, folder)])
        assert_each_exact(judges, ["some"], generate(llm, [LoRARequest("changing", 2, folder, load_inplace=True)]))
        with pytest.raises(RequestError, match="one or None for each of the 1 prompts"):
            llm.generate("a", lora_request=[None, None])


def test_the_ranks_keep_an_adapter_until_its_last_request_ends():
    calls, open_replies = [], []
    options = parse_options({"model": "m", "enable_lora": True, "max_cpu_loras": 2})
    held = Adapters(options, mock.Mock(call=calls.append), open_replies)
    for name in "ab":
        held.add(Adapter(name, name), AdapterWeights(name.encode(), b""))
    open_replies.append(mock.Mock(request=Request(id=0, prompt=[0], max_tokens=1)))
    held.assign(open_replies, held.named["a"])
    held.add(Adapter("twin", "b"), AdapterWeights(b"b", b""))
    held.remove("b")
    held.remove("a")
    assert [type(call) for call in calls] == [LoadAdapter] * 2
    held.add(Adapter("c", "c"), AdapterWeights(b"c", b""))
    assert calls[-1] == UnloadAdapters(keys=[b"b"])
    open_replies.clear()
    held.trim()
    assert calls[4:] == [UnloadAdapters(keys=[b"a"])]


def complete(server, model, prompt, tokens=6, **more):
    extra = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.client.completions.create(
        model=model, prompt=prompt, max_tokens=tokens, temperature=0, logprobs=10, extra_body=extra, **more
    )


def as_run(prompt, answers):
    choices = [answer.choices[0] for answer in answers]
    tops = [top for choice in choices for top in choice.logprobs.top_logprobs]
    steps = [{int(name.split(":")[1]): value for name, value in top.items()} for top in tops]
    return prompt, [token for choice in choices for token in choice.token_ids], steps


def test_server(tiny, adapters, judges, tmp_path):
    for name in ("other", "some"):
        shutil.copytree(adapters[name], tmp_path / name)
    edit_json(shutil.copytree(adapters["all"], tmp_path / "dora") / "adapter_config.json", use_dora=True)
    listed = [f"all={adapters['all']}", json.dumps({"name": "some", "path": str(adapters["some"])})]
    flags = ["--enable-lora", "--max-cpu-loras", 1, "--allowed-lora-path", tmp_path, "--lora-modules", *listed]
    (prompt,) = random_prompts(20)
    with serve(tiny, *FLAGS, *flags) as server:
        client = server.client

        def post(verb, **body):
            return server.http.post(f"/v1/{verb}_lora_adapter", json=body)

        def assert_serves(model, name):
            answer = complete(server, model, prompt)
            assert answer.model == model
            assert_each_exact(judges, [name], [as_run(prompt, [answer])])

        assert [each.id for each in client.models.list()] == ["model", "all", "some"]
        assert client.models.retrieve("all").parent == "model"
        for model, name in (("all", "all"), ("model", None), ("some", "some")):
            assert_serves(model, name)

        messages = [{"role": "user", "content": "Hi"}]
        texts = {}
        for model in ("model", "all"):
            chat = client.chat.completions.create(model=model, messages=messages, max_tokens=8, temperature=0)
            response = client.responses.create(model=model, input=messages, max_output_tokens=8, temperature=0)
            body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0}
            message = server.http.post("/v1/messages", json=body).json()
            texts[model] = chat.choices[0].message.content
            assert (chat.model, response.model, message["model"]) == (model,) * 3
            assert response.output_text == message["content"][0]["text"] == texts[model]
        assert texts["model"] != texts["all"]

        assert post("load", lora_name="new", lora_path="other").status_code == 200
        for body, words in (
            ({"lora_name": "new", "lora_path": "some"}, "load_inplace"),
            ({"lora_name": "model", "lora_path": "some"}, "base model's name"),
            ({"lora_name": "x", "lora_path": str(adapters["all"])}, "outside the folder"),
            (
                {"lora_name": "new", "lora_path": "dora", "load_inplace": True},
                "adapter new cannot be used. It uses DoRA",
            ),
            ({"lora_name": "x"}, "lora_path"),
        ):
            refusal = post("load", **body)
            assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]
        assert_serves("new", "other")

        # One stream runs, and one waits for the slot, while their adapters are replaced and unloaded.
        streams = [complete(server, model, prompt, 150, stream=True) for model in ("new", "all")]
        assert post("load", lora_name="new", lora_path="some", load_inplace=True).status_code == 200
        assert post("unload", lora_name="all").status_code == 200
        assert_each_exact(judges, ["other", "all"], [as_run(prompt, stream) for stream in streams])
        assert_serves("new", "some")
        assert [each.id for each in client.models.list()] == ["model", "some", "new"]
        assert post("unload", lora_name="all").status_code == 404
        with pytest.raises(openai.NotFoundError, match="model, some, new"):
            complete(server, "all", prompt)


def test_the_routes_are_off_by_default():
    def lora_routes(**settings):
        app = make_app(mock.Mock(), ServerOptions(served_model_name=["model"], **settings))
        return [route.path for route in app.routes if "lora" in route.path]

    assert not lora_routes()
    assert len(lora_routes(allowed_lora_path="folder")) == 2


@pytest.mark.matrix
def test_a_wrong_adapter_stops_the_start(tiny, adapters):
    flags = ["--enable-lora", "--lora-modules", f"wide={adapters['other']}", "--max-lora-rank", 8]
    done = run_engine("serve", tiny, "--port", 0, *FLAGS, *flags)
    assert done.returncode and "The adapter wide cannot be used" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.matrix
def test_bench_with_dummy_adapters(tiny):
    flags = ["--load-format", "dummy", "--enable-lora", "--max-loras", 2, "--lora-modules", "a=1", "b=2", "c=3"]
    done = run_engine("bench", tiny, "--device", "cpu", "--workload", "decode-16", "--repeats", 1, "--json", *flags)
    assert json.loads(done.stdout)["decode-16"]["tokens_per_second"] > 0


@pytest.mark.matrix
def test_adapters_outlive_sleep(tiny, adapters, judges):
    requests = [LoRARequest("all", 1, adapters["all"]), None]
    with LLM(tiny, enable_lora=True, enable_sleep_mode=True, **SMALL) as llm:
        generate(llm, requests)
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert_each_exact(judges, ["all", None], generate(llm, requests))


@pytest.mark.matrix
def test_a_mistyped_target_is_refused_with_pipeline_stages(tiny):
    """No stage knows all modules, but the check of the checkpoint builds the whole model."""
    with pytest.raises(EngineError, match="qkv takes no adapters"):
        LLM(tiny, enable_lora=True, lora_target_modules=["o_proj", "qkv"], pipeline_parallel_size=2, **SMALL)
