"""The command line, `--config` and `LLM(...)` take what vLLM's do, and drop nothing in silence."""

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from engine import EngineError
from engine.cli.flags import engine_options, server_options
from engine.cli.main import parse
from engine.config.options import NAMES, parse_options
from engine.config.vllm_flags import UNSUPPORTED
from engine.model.checkpoint.generation import read_suggested
from engine.model.checkpoint.source import Source
from engine.model.quantization.settings import with_named_method
from engine.utils.console import log


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    return caplog


def read(command):
    _, arguments = parse(shlex.split(command))
    return engine_options(arguments), server_options(arguments)


@pytest.mark.parametrize(
    ("command", "expected", "noted"),
    [
        (
            """serve moonshotai/Kimi-K2.7-Code --served-model-name kimi --trust-remote-code --tensor-parallel-size 8
            --mm-encoder-tp-mode data --max-model-len 262144 --gpu-memory-utilization 0.6 --port 8003 --host 0.0.0.0
            --tool-call-parser kimi_k2 --enable-auto-tool-choice --reasoning-parser kimi_k2 --kv-cache-dtype fp8""",
            {"served_model_name": ["kimi"], "port": 8003, "kv_cache_dtype": "fp8", "reasoning_parser": "kimi_k2"},
            {"--trust-remote-code"},
        ),
        (
            """serve Qwen/Qwen3-8B --gpu-memory-utilization 0.9 --max-model-len 32768 --port 8000 --max-num-seqs 16
            -tp 2 --attention-backend TRITON_ATTN --served-model-name test""",
            {"model": "Qwen/Qwen3-8B", "tensor_parallel_size": 2, "max_num_seqs": 16},
            {"--attention-backend"},
        ),
        (
            """serve --model mistralai/Mistral-Small-4-119B-2603 --tensor-parallel-size 2 --max-model-len 32768
            --gpu-memory-utilization 0.90 --port 8000 --trust-remote-code --enable-prefix-caching
            --enable-chunked-prefill --max-num-seqs 128 --max-num-batched-tokens 8192 --swap-space 8
            --enable-auto-tool-choice --tool-call-parser mistral""",
            {"model": "mistralai/Mistral-Small-4-119B-2603", "enable_auto_tool_choice": True},
            {"--trust-remote-code", "--enable-chunked-prefill", "--swap-space"},
        ),
        (
            """serve deepseek-ai/DeepSeek-R1 --tokenizer deepseek-ai/DeepSeek-R1 --host 0.0.0.0 --port 30001
            --trust-remote-code --tensor-parallel-size 8 --max-model-len 65536""",
            {"tokenizer": "deepseek-ai/DeepSeek-R1", "host": "0.0.0.0", "max_model_len": 65536},
            {"--trust-remote-code"},
        ),
        (
            """serve m --max_model_len=128k --no-enable_prefix_caching -ep -q awq --allowed-origins '["a", "b"]'
            --hf-overrides.rope_scaling.factor 4 --hf-overrides.rope_scaling.rope_type=yarn -O3 -cc.mode=3
            --default-chat-template-kwargs.enable_thinking False --runner generate --no-enable-moe-shared-loras""",
            {
                "max_model_len": 128000,
                "enable_prefix_caching": False,
                "enable_expert_parallel": True,
                "quantization": "awq",
                "allowed_origins": ["a", "b"],
                "hf_overrides": {"rope_scaling": {"factor": 4, "rope_type": "yarn"}},
                "default_chat_template_kwargs": {"enable_thinking": False},
            },
            {"--optimization-level", "--compilation-config", "--enable-moe-shared-loras"},
        ),
        (
            "serve m --max-model-len -1 --load-format mistral --nnodes 2 --node-rank 1 --headless",
            {"max_model_len": None, "load_format": "auto"},
            {"--headless"},
        ),
    ],
)
def test_commands_as_vllms_users_type_them(lines, command, expected, noted):
    options, server = read(command)
    assert {name: getattr(options if hasattr(options, name) else server, name) for name in expected} == expected
    assert sorted(line.split()[0] for line in lines.messages) == sorted(noted)


def test_flags_that_spell_another_setting(monkeypatch, tiny):
    monkeypatch.setenv("HF_TOKEN", "")
    options, _ = read("serve m --hf-token made-up --kv-cache-dtype bfloat16 --rope-scaling.factor 4 --rope-theta 5")
    assert (options.hf_token, os.environ["HF_TOKEN"]) == (None, "made-up")
    assert (options.dtype, options.kv_cache_dtype) == ("bfloat16", "auto")
    config = Source(str(tiny)).read_config(options.hf_overrides)
    assert (config["rope_scaling"]["factor"], config["rope_parameters"]["rope_theta"]) == (4, 5)


@pytest.mark.parametrize(
    ("flags", "max_images", "noted"),
    [
        ("", 999, ""),
        ("--language-model-only --limit-mm-per-prompt.image 3", 0, ""),
        ("""--limit-mm-per-prompt '{"image": 4, "video": 0}'""", 4, ""),
        ("--limit-mm-per-prompt image=2,video=1", 2, "no effect on video"),
        ("--limit-mm-per-prompt.video 0 --allowed-local-media-path '' --mm-processor-cache-gb 0", 999, ""),
        ("--limit-mm-per-prompt.image.count 0", 0, ""),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512, "height": 512}}'""", 2, "width, height"),
        ("""--media-io-kwargs '{"video": {"num_frames": -1}}'""", 999, "no effect on video"),
        ("--mm-processor-cache-type shm --allowed-media-domains a.example b.example", 999, "resized on the host"),
    ],
)
def test_flags_about_pictures(lines, flags, max_images, noted):
    assert read(f"serve m {flags}")[0].max_images == max_images
    assert [noted in line for line in lines.messages] == [True] * bool(noted)


def test_python_takes_the_same(lines):
    given = {"model": "m", "trust_remote_code": True, "tool_call_parser": "mistral", "seed": None}
    assert parse_options(given | {"disable_log_stats": True}).tool_call_parser == "mistral"
    assert len(lines.messages) == 2
    with pytest.raises(EngineError, match="Leave out --enable-tower-connector-lora"):
        parse_options({"model": "m", "enable_tower_connector_lora": True})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lora-modules a=b c=d", "needs --enable-lora"),
        ("--middleware auth.Check", "Leave out --middleware"),
        ("--logprobs-mode processed_logits", "Leave out --logprobs-mode"),
        (
            "--default-mm-loras x --grpc --max-expert-lora-rank 2",
            "(?s)Leave out --[a-z-]+, --[a-z-]+\\.\n.*Leave out --grpc",
        ),
        ("--headless", "Leave out --headless"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--api-key ''", "--api-key is empty"),
        ("--kv-cache-dtype bfloat16 --dtype half", "needs --dtype bfloat16"),
        ("--limit-mm-per-prompt.image -1", "-1 is not a count of images"),
        ("--media-io-kwargs.image.rgba_background_color black", "write a color"),
        ("--port 70000", "port=70000"),
        ("--model other", "Two models"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, expected):
    with pytest.raises(EngineError, match=expected):
        read(f"serve m {flags}")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("serve --tensor-paralel-size 2 m", "Did you mean --tensor-parallel-size?"),
        ("serve m --api-keys=secret", "Unknown flag --api-keys. Did you mean --api-key?"),
        ("serve m --max-model-len lots", "'lots' is not a whole number"),
        ("serve m --kv-cache-dtype fp8_e5m2", "one of auto, bfloat16, float16, fp8, fp8_e4m3"),
        ("serve m --hf-overrides {a:1}", "is not JSON"),
        ("serv m", "Did you mean serve?"),
    ],
)
def test_a_mistyped_command_gets_one_line(capsys, command, expected):
    with pytest.raises(SystemExit, match="2"):
        read(command)
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


CONFIG = """\
# Café
model: org/name
max_model_len: 32K
Tensor-Parallel-Size: "2"
port: 9000
api-key: 0123
revision: 1e10
enable-prefix-caching: No
served-model-name: [a, 7]
hf-overrides:
  rope_theta: 1e6
limit-mm-per-prompt: {image: 0}
seed:
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_config_file_equals_its_flags_and_loses_to_them(tmp_path, encoding, newline):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    assert read(f"serve --config {path} -tp 4") == read(
        """serve org/name --max-model-len 32768 -tp 4 --port 9000 --api-key 0123 --revision 1e10
        --no-enable-prefix-caching --served-model-name a 7 --hf-overrides.rope_theta 1000000
        --limit-mm-per-prompt.image 0"""
    )
    assert read(f"serve other --config {path}")[0].model == "other"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"port: 1\nmax-num-seq: 2", "line 2: Unknown option 'max_num_seq'. Did you mean 'max_num_seqs'"),
        (b"max-num-seqs: 1\nmax_num_seqs: 2", "line 2: max_num_seqs was already set"),
        (b"gpu-memory-utilization: 0,9", "'0,9' is not a number"),
        (b"port: [1]", "takes a whole number"),
        (b"api-key:secret", "does not hold options"),
        (b"port: 1\napi-key: 'secret\nseed: 1", "line 2: this is not YAML"),
        (b"port: 1\n# caf\xe9\n", "not UTF-8 text, from line 2"),
        (b"seed: 1\nport:\t9000", "line 2: this is not YAML.*no tabs"),
        ("seed: 1\nport:\xa09000\nhost: a".encode(), "line 2: this is not YAML.*no-break"),
        (b"seed: 1\nhf-overrides:\n    a: 1\n  b: 2", "line 4, in"),
        (b"api-key:\n", "--api-key is empty"),
        (b"enable-tower-connector-lora: true", "Adapters"),
    ],
)
def test_a_wrong_config_file(tmp_path, text, expected):
    (path := tmp_path / "serve.yaml").write_bytes(text)
    with pytest.raises(EngineError, match=expected) as caught:
        read(f"serve m --config {path}")
    assert "secret" not in str(caught.value)


def test_quantization_must_agree_with_the_checkpoint():
    names = {None: "fp8", "awq_marlin": "awq", "moe_wna16": "gptq", "fp8": "fp8", "auto_round": "auto-round"}
    for named, own in names.items():
        assert with_named_method(named, {"quant_method": own}) == {"quant_method": own}
    with pytest.raises(EngineError, match="says fp8, but the checkpoint is awq"):
        with_named_method("fp8", {"quant_method": "awq"})


def test_where_sampling_defaults_come_from(tmp_path):
    def suggested(**options):
        own = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 100}
        return read_suggested(parse_options({"model": "m", **options}), own)

    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 7}')
    assert suggested() == ({"temperature": 0.6, "top_k": 20}, None)
    assert suggested(generation_config="vllm") == ({}, None)
    assert suggested(generation_config=str(tmp_path)) == ({"top_p": 0.5}, 7)
    assert suggested(override_generation_config={"top_k": 5}).sampling == {"temperature": 0.6, "top_k": 5}
    assert suggested(override_generation_config={"presence_penalty": 1.5}).sampling["presence_penalty"] == 1.5
    for wrong, expected in (({"top_p": 3}, "--override-generation-config: top_p"), ({"topk": 3}, "cannot set topk")):
        with pytest.raises(EngineError, match=expected):
            suggested(override_generation_config=wrong)
    with pytest.raises(EngineError, match="no folder with"):
        suggested(generation_config="atuo")


def test_the_page_of_options_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "document_options.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/document_options.py"
    assert len(set(NAMES)) == len(NAMES) > len(UNSUPPORTED)


def test_help_imports_nothing_slow():
    code = """if True:
        import contextlib, sys
        from engine.cli.main import COMMANDS, parse
        for name in ["", *COMMANDS]:
            with contextlib.suppress(SystemExit):
                parse([*name.split(), "--help"])
        sys.exit(" ".join({"torch", "numpy", "fastapi", "transformers", "huggingface_hub"} & set(sys.modules)) or 0)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--max-model-len" in done.stdout
