"""The engine's options. This one definition serves the command line, `--config`, `LLM(...)` and the docs."""

import difflib
import os
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engine.config.lora import read_lora_modules
from engine.config.media import check_media_options, image_limit
from engine.config.pooling import asked_task, read_pooler_config
from engine.config.speculative import Speculation, note_unused, read_speculation
from engine.config.vllm_flags import UNSUPPORTED, flag, note, without_unsupported
from engine.utils.errors import EngineError

Count = Annotated[int, Meta(ge=1)]
Dtype = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str, _help("A name on the Hugging Face hub, or a folder.")]
    revision: Annotated[str | None, _help("Branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[str | None, _help("Take the tokenizer from this name or folder instead.")] = None
    tokenizer_revision: Annotated[str | None, _help("Branch, tag or commit of a hub tokenizer.")] = None
    download_dir: Annotated[str | None, _help("Keep a hub model's weights here, not in the hub's cache.")] = None
    hf_token: Annotated[str | None, _help("The token for the hub. Default: HF_TOKEN, or `hf auth login`'s.")] = None
    skip_tokenizer_init: Annotated[bool, _help("Load no tokenizer; take and give token ids.")] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _help("dummy makes random weights from config.json alone.")
    ] = "auto"
    hf_overrides: Annotated[dict[str, Any], _help("JSON that is merged into config.json. null removes a key.")] = {}
    rope_scaling: Annotated[dict[str, Any], _help("Short for that key of --hf-overrides.")] = {}
    rope_theta: Annotated[float | None, _help("Short for that key of --hf-overrides.")] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"], _help("pooling embeds or scores. auto goes by the checkpoint's files.")
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"], _help("Makes a language model only embed, or only score pairs.")
    ] = "auto"
    task: Annotated[
        Literal["auto", "generate", "embed", "embedding", "classify", "score"], _help("The older form of those two.")
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any], _help('JSON that wins over the pooling files, such as {"pooling_type": "MEAN"}.')
    ] = {}
    generation_config: Annotated[
        str,
        _help("Where sampling defaults come from: auto for the model's, vllm for the neutral ones, or a folder."),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], _help("JSON of sampling defaults that win over those. max_new_tokens caps every reply.")
    ] = {}
    quantization: Annotated[
        str | None,
        _help(
            "fp8 quantizes a 16-bit checkpoint while it loads. A quantized one's method is detected, and must agree."
        ),
    ] = None
    dtype: Annotated[Dtype, _help("auto is the checkpoint's, unless the chip is slow at it.")] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"],
        _help("fp8 halves the KV cache, at some cost in accuracy. A 16-bit type is also the model's."),
    ] = "auto"
    plugin: Annotated[
        str | None, _help("Use this family plugin instead of the detected one; reference is plain PyTorch.")
    ] = None
    device: Annotated[Literal["auto", "cpu"], _help("cpu ignores any GPU.")] = "auto"
    max_model_len: Annotated[
        Count | None, _help("Most tokens in a prompt plus its reply. Default: the model's, or what fits.")
    ] = None
    max_num_seqs: Annotated[Count, _help("Most requests that run at once.")] = 256
    max_num_batched_tokens: Annotated[
        Count | None, _help("Most tokens in one step. Default: 8192 on a GPU, 2048 on a CPU.")
    ] = None
    block_size: Annotated[Count, _help("Tokens in a block of the KV cache. Any size works.")] = 16
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], _help("Share of the GPU's memory to use; the KV cache fills it.")
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        Count | None, _help("Size of the KV cache, in place of that share. On a CPU the default is 2 GiB.")
    ] = None
    num_gpu_blocks_override: Annotated[Count | None, _help("Size of the KV cache, in blocks for each cache group.")] = (
        None
    )
    enable_prefix_caching: Annotated[bool, _help("Reuse the cache of prompts that start alike.")] = True
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)],
        _help("GiB of host memory for evicted prefixes, for each replica: its ranks divide it."),
    ] = 0
    speculative_config: Annotated[
        dict[str, Any], _help('Speculative decoding, as JSON such as {"method": "ngram", "num_speculative_tokens": 3}.')
    ] = {}
    spec_method: Annotated[str | None, _help("Short for its method.")] = None
    spec_model: Annotated[str | None, _help("Short for its model.")] = None
    spec_tokens: Annotated[Count | None, _help("Short for its num_speculative_tokens.")] = None
    enable_lora: Annotated[bool, _help("Serve LoRA adapters beside the model.")] = False
    lora_modules: Annotated[
        list[str | dict[str, Any]], _help('Adapters, each as NAME=PATH or {"name": "NAME", "path": "PATH"}.')
    ] = []
    max_loras: Annotated[Count, _help("Most adapters in one step. Each takes a slot in the GPU's memory.")] = 1
    max_lora_rank: Annotated[Count, _help("The highest rank of an adapter. Every slot is this large.")] = 16
    max_cpu_loras: Annotated[
        Count | None,
        _help("Most adapters that stay in host memory. Default: 16, or more for the slots and --lora-modules."),
    ] = None
    lora_target_modules: Annotated[
        list[str], _help("Only these modules take adapters, such as q_proj. Default: all that can.")
    ] = []
    language_model_only: Annotated[bool, _help("Load no vision tower, and serve only text.")] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any],
        _help('Most pictures in a request, as JSON such as {"image": 4}. 0 loads no vision tower. Default: 999.'),
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], _help('JSON of settings for the image processor, such as {"max_pixels": 1048576}.')
    ] = {}
    mm_encoder_tp_mode: Annotated[
        Literal["weights", "data"], _help("Ranks share the vision tower's weights, or each encodes whole pictures.")
    ] = "weights"
    mm_processor_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)], _help("GiB of host memory for pictures that were already resized.")
    ] = 1
    media_io_kwargs: Annotated[
        dict[str, Any],
        _help('What shows through a transparent picture, as {"image": {"rgba_background_color": [0, 0, 0]}}.'),
    ] = {}
    allowed_media_domains: Annotated[
        list[str], _help("Hosts from which a request's pictures may be fetched. Default: none.")
    ] = []
    allowed_local_media_path: Annotated[
        str | None, _help("A folder whose pictures a request may name with a file: URL. Default: none.")
    ] = None
    tensor_parallel_size: Annotated[Count, _help("GPUs that share each layer.")] = 1
    decode_context_parallel_size: Annotated[
        Count, _help("GPUs of a tensor-parallel group that each cache a shard of every request, in place of a copy.")
    ] = 1
    pipeline_parallel_size: Annotated[Count, _help("Groups of GPUs that each take a run of the layers.")] = 1
    data_parallel_size: Annotated[
        Count, _help("Replicas behind the one port, each with its own requests and cache.")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, _help("Divide whole experts among all GPUs, also those of data-parallel replicas.")
    ] = False
    nnodes: Annotated[Count, _help("Hosts. Run the same command on each.")] = 1
    node_rank: Annotated[Annotated[int, Meta(ge=0)], _help("This host's number. Host 0 serves the requests.")] = 0
    master_addr: Annotated[str, _help("The address at which the others reach host 0.")] = "127.0.0.1"
    master_port: Annotated[Annotated[int, Meta(ge=1, le=65535)], _help("And the port.")] = 29501
    distributed_backend: Annotated[
        Literal["auto", "gloo"], _help("auto is RCCL on GPUs. gloo is slow, but lets ranks share a GPU.")
    ] = "auto"
    disable_custom_all_reduce: Annotated[
        bool, _help("Send every all-reduce through RCCL, and none through peer memory.")
    ] = False
    distributed_timeout_seconds: Annotated[
        Count | None, _help("How long a rank may be silent or missing. It never shortens a limit on its work.")
    ] = None
    enable_sleep_mode: Annotated[
        bool, _help("With --api-key, serve the routes for sleep and weight updates. `LLM` can always do both.")
    ] = False
    enforce_eager: Annotated[bool, _help("Capture no graphs.")] = False
    seed: Annotated[int, _help("Seeds the requests that bring no seed of their own.")] = 0
    max_logprobs: Annotated[Annotated[int, Meta(ge=0)], _help("Most logprobs a request may ask for.")] = 20
    chat_template: Annotated[
        str | None, _help("A Jinja file, or the template itself, in place of the model's chat template.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], _help("JSON of variables for the chat template. A request's own win.")
    ] = {}
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"], _help("openai gives the template each content as a list of text parts.")
    ] = "auto"
    parse_special_tokens: Annotated[
        bool, _help("Let the text of messages and tools spell control tokens, as vLLM does. It can then forge turns.")
    ] = False
    enable_auto_tool_choice: Annotated[
        bool, _help("Require a tool call parser. Without this, one is used if the model's format is known.")
    ] = False
    tool_call_parser: Annotated[str | None, _help("The format of tool calls. Default: the model's.")] = None
    reasoning_parser: Annotated[str | None, _help("The format of reasoning. Default: the model's.")] = None

    @property
    def max_images(self) -> int:
        """The most pictures in a request. With 0, no vision tower is loaded."""
        return 0 if self.language_model_only else image_limit(self.limit_mm_per_prompt)

    @property
    def kv_offloading_bytes(self) -> int:
        return int(self.kv_offloading_size * 2**30) if self.enable_prefix_caching else 0

    @property
    def speculation(self) -> Speculation | None:
        values = dict(self.speculative_config)
        shorthands = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
        for name, key in shorthands.items():
            if (value := getattr(self, name)) and values.setdefault(key, value) != value:
                raise EngineError(f"{flag(name)} and --speculative-config disagree about {key}. Give one.")
        return read_speculation(values)

    def without_speculation(self) -> "Options":
        return msgspec.structs.replace(self, speculative_config={}, spec_method=None, spec_model=None, spec_tokens=None)


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The HTTP server's options. They are kept out of `Options`, which go to the workers and to other hosts."""

    host: Annotated[str, _help("The address to listen on. Only this machine reaches 127.0.0.1.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], _help("0 takes any free one.")] = 8000
    uds: Annotated[str | None, _help("Listen on this Unix socket, in place of the host and the port.")] = None
    served_model_name: Annotated[list[str], _help("What clients call the model. Default: as it was given.")] = []
    api_key: Annotated[list[str], _help("Clients must send one of these keys. Default: VLLM_API_KEY, if set.")] = []
    root_path: Annotated[str, _help("The path under which a proxy offers this server.")] = ""
    allowed_origins: Annotated[list[str], _help("Web origins whose pages may call the server, or *.")] = []
    allowed_methods: Annotated[list[str], _help("The methods that they may use. Default: all.")] = []
    allowed_headers: Annotated[list[str], _help("The headers that they may send. Default: all.")] = []
    allow_credentials: Annotated[bool, _help("Let them send cookies.")] = False
    ssl_certfile: Annotated[str | None, _help("Serve HTTPS with this PEM certificate.")] = None
    ssl_keyfile: Annotated[str | None, _help("Its private key, if that is in a file of its own.")] = None
    ssl_ca_certs: Annotated[str | None, _help("The authorities that sign clients' certificates.")] = None
    ssl_cert_reqs: Annotated[
        Annotated[int, Meta(ge=0, le=2)], _help("1 checks a client's certificate if it has one; 2 requires one.")
    ] = 0
    ssl_ciphers: Annotated[str | None, _help("The ciphers for TLS 1.2, in OpenSSL's notation.")] = None
    allowed_lora_path: Annotated[
        str | None, _help("A folder from which clients may load and unload adapters. Default: none.")
    ] = None
    max_body_bytes: Annotated[Count, _help("The largest request. A larger one gets 413.")] = 32 * 2**20
    max_num_queued_reqs: Annotated[Count, _help("Most requests that wait or run. The next gets 429.")] = 8192
    shutdown_timeout: Annotated[
        Annotated[int, Meta(ge=0)], _help("Seconds that open requests get to finish, after SIGTERM.")
    ] = 25
    sse_keep_alive_interval: Annotated[
        Annotated[float, Meta(ge=0, le=3600)], _help("Seconds of silence after which a stream gets a keep-alive event.")
    ] = 0
    enable_log_requests: Annotated[bool, _help("Log each request's id, size, settings and status; never its text.")] = (
        False
    )
    enable_request_id_headers: Annotated[bool, _help("Send X-Request-Id even if the request had none.")] = False
    disable_log_stats: Annotated[bool, _help("Log no throughput line.")] = False
    disable_fastapi_docs: Annotated[bool, _help("Serve no /docs, /redoc or /openapi.json.")] = False


NAMES = (*Options.__struct_fields__, *ServerOptions.__struct_fields__, *UNSUPPORTED)
SYNONYMS: dict[str, dict[str, Any]] = {
    "max_model_len": {"auto": None, "-1": None},
    "max_logprobs": {"-1": 2**31},
    "hf_token": {"True": None, "true": None},
    "device": {"cuda": "auto"},
    "load_format": dict.fromkeys(("hf", "mistral", "fastsafetensors", "runai_streamer"), "auto"),
    "quantization": {"None": None, "none": None},
}
"""Values that vLLM takes, and what they are here."""

_SECRETS = ("api_key", "hf_token")
_Kind = TypeVar("_Kind", Options, ServerOptions)


def merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`values` with `overrides` applied. Objects merge at every depth, and None removes a key."""
    result = dict(values)
    for key, override in overrides.items():
        if override is None:
            result.pop(key, None)
        elif isinstance(override, dict):
            inner = result.get(key)
            result[key] = merged(inner if isinstance(inner, dict) else {}, override)
        else:
            result[key] = override
    return result


def unknown_option(name: str) -> str:
    nearest = difflib.get_close_matches(name, NAMES, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "`engine serve --help` lists the options."
    return f"Unknown option {name!r}. {hint}"


def _convert(values: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """Checks the values and makes the options. None stands for the default."""
    plain = {name: SYNONYMS.get(name, {}).get(str(value), value) for name, value in values.items()}
    try:
        return msgspec.convert({name: value for name, value in plain.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        problem = f"{found[2]}={values[found[2]]!r}: {found[1]}" if found and found[2] not in _SECRETS else error
        raise EngineError(f"Invalid option {problem}. `engine serve --help` says what it takes.") from None


def _with_shorthands_applied(options: Options) -> Options:
    """Folds the options that only spell another setting into that one."""
    if options.hf_token:  # the hub's client reads it there, in this process and in the workers
        os.environ["HF_TOKEN"] = options.hf_token.strip()
    rope: dict[str, Any] = {"rope_scaling": options.rope_scaling} if options.rope_scaling else {}
    if options.rope_theta is not None:
        rope["rope_theta"] = options.rope_theta
    if both := sorted(rope.keys() & options.hf_overrides.keys()):
        raise EngineError(f"{flag(both[0])} and --hf-overrides both set {both[0]}. Give one.")
    changes: dict[str, Any] = {"hf_token": None, "hf_overrides": options.hf_overrides | rope}
    if (cache := options.kv_cache_dtype) in ("bfloat16", "float16"):
        if {"half": "float16", "auto": cache}.get(options.dtype, options.dtype) != cache:
            raise EngineError(f"--kv-cache-dtype {cache} needs --dtype {cache}. Give that, or leave one out.")
        changes |= {"dtype": cache, "kv_cache_dtype": "auto"}
    return msgspec.structs.replace(options, rope_scaling={}, rope_theta=None, **changes)


def _check_lora(options: Options) -> None:
    if read_lora_modules(options.lora_modules) and not options.enable_lora:
        raise EngineError("--lora-modules needs --enable-lora. Add that, or leave this out.")
    if options.max_cpu_loras and options.max_cpu_loras < options.max_loras:
        raise EngineError(f"--max-cpu-loras is below --max-loras. Make it {options.max_loras} or more.")


def parse_options(values: dict[str, Any]) -> Options:
    for name in values:
        if name not in NAMES:
            raise EngineError(unknown_option(name))
        if name in ServerOptions.__struct_fields__:
            note(name, "only `engine serve` uses it")
    options = _with_shorthands_applied(_convert(without_unsupported(values), Options))
    if options.kv_cache_memory_bytes and options.num_gpu_blocks_override:
        raise EngineError("kv_cache_memory_bytes and num_gpu_blocks_override both size the cache. Give one.")
    if options.skip_tokenizer_init and options.tokenizer:
        raise EngineError("tokenizer names a tokenizer, and skip_tokenizer_init asks for none. Give one.")
    if options.kv_offloading_size and not options.enable_prefix_caching:
        note("kv_offloading_size", "only cached prefixes are offloaded, and prefix caching is off")
    if options.speculation:
        note_unused(options.speculative_config)
    _check_lora(options)
    asked_task(options.runner, options.task, options.convert)
    read_pooler_config(options.pooler_config)
    check_media_options(options.limit_mm_per_prompt, options.media_io_kwargs)
    return options


def parse_server_options(values: dict[str, Any]) -> ServerOptions:
    options = _convert(values, ServerOptions)
    # An unset shell variable must not leave the server open.
    if "api_key" in values and not (options.api_key and all(key.strip() for key in options.api_key)):
        raise EngineError("--api-key is empty. Give a key, or leave the option out.")
    if not options.ssl_certfile:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(options, name):
                raise EngineError(f"{flag(name)} needs --ssl-certfile. Add that, or leave this out.")
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise EngineError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against. Add it.")
    return options
