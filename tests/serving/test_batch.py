"""`engine run-batch`, and vLLM's way to start the server with `python -m`."""

import json
import subprocess
import sys

import torch

from engine.cli.main import main
from support import oracle

HI = [{"role": "user", "content": "Hi"}]


def line(name, url, **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def test_each_line_gets_its_own_result_as_it_finishes(tiny, tmp_path):
    greedy = {"prompt": [1, 2, 3], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [
        line("long", "/v1/completions", **greedy, max_tokens=100),
        line("chat", "/v1/chat/completions", messages=HI, max_tokens=1),
        "",
        '{"custom_id": "cut',
        line("route", "/v1/audio/speech"),
        line("hot", "/v1/completions", prompt="a", temperature=-1),
        line("stream", "/v1/completions", prompt="a", stream=True),
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    (target := tmp_path / "out.jsonl").write_text("earlier\n")
    main(["run-batch", "--model", str(tiny), "--device", "cpu", "-i", str(source), "-o", str(target)])
    results = {each["custom_id"]: each for each in map(json.loads, target.read_text().splitlines())}
    assert list(results)[-1] == "long"
    assert results["chat"]["response"]["body"]["object"] == "chat.completion"
    expected = oracle.load(tiny).generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    assert results["long"]["response"]["body"]["choices"][0]["token_ids"][:8] == expected
    errors = {name: each["error"]["message"] for name, each in results.items() if each["error"]}
    starts = {
        None: "Line 4: it is not JSON",
        "route": "Line 5: it must",
        "hot": "Line 6: temper",
        "stream": "Line 7: a",
    }
    assert {name: errors[name][: len(starts[name])] for name in errors} == starts


def test_vllms_module_path_takes_the_flags_of_serve():
    command = [sys.executable, "-m", "engine.entrypoints.openai.api_server", "--model", "m", "--port", "70000"]
    assert "port=70000" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
