"""`engine serve` as a user runs it, on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ENGINE = [sys.executable, "-m", "engine"]


def run_engine(*arguments, env=None):
    command = [*ENGINE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), check=False)


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        while not (found := re.search(r"Ready in .* at (\S+)\n", self.log)):
            assert process.poll() is None, self.log
            time.sleep(0.1)
        self.http = httpx.Client(base_url=found[1], timeout=300, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{found[1]}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        """By rank."""
        children = psutil.Process(self.process.pid).children()
        return sorted(
            (child for child in children if "engine.worker" in child.cmdline()),
            key=lambda child: (child.create_time(), child.pid),
        )

    @property
    def worker(self):
        (only,) = self.workers
        return only

    def metrics(self):
        """Without their prefix, and with the reason or the bucket's edge after the name."""
        families = text_string_to_metric_families(self.http.get("/metrics", headers={"x-api-key": ""}).text)
        samples = [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]
        assert {sample.labels["model_name"] for sample in samples} == {"model"}
        return {
            sample.name[5:] + sample.labels.get("finished_reason", sample.labels.get("le", "")): sample.value
            for sample in samples
        }

    def greedy(self, prompts, tokens):
        """As `oracle.greedy`."""
        extra = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        answer = self.client.completions.create(
            model="model", prompt=prompts, max_tokens=tokens, temperature=0, logprobs=10, extra_body=extra
        )
        return [
            (
                prompt,
                choice.token_ids,
                [
                    {int(name.split(":")[1]): value for name, value in top.items()}
                    for top in choice.logprobs.top_logprobs
                ],
            )
            for prompt, choice in zip(prompts, answer.choices, strict=True)
        ]


@contextmanager
def serve(model, *flags, env=None, engine=ENGINE, echo=True):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stream:
        command = [*engine, "serve", str(model), "--port", "0", "--served-model-name", "model", *map(str, flags)]
        process = subprocess.Popen(command, stdout=stream, stderr=stream, cwd=folder, env=os.environ | (env or {}))
        try:
            yield Server(process, log)
        finally:
            process.terminate()
            process.wait(30)
            print(log.read_text() * echo, end="")
