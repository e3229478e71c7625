"""The engine's options. This one definition serves the command line and `LLM(...)`."""

import difflib
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.errors import EngineError
from engine.foreign import without_foreign

Count = Annotated[int, Meta(ge=1)]
Dtype = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]


def _help(text: str) -> Meta:
    return Meta(description=text)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str, _help("A name on the Hugging Face hub, or a folder.")]
    revision: Annotated[str | None, _help("Branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[str | None, _help("Take the tokenizer from this name or folder instead.")] = None
    skip_tokenizer_init: Annotated[bool, _help("Load no tokenizer; take and give token ids.")] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _help("dummy makes random weights from config.json alone.")
    ] = "auto"
    hf_overrides: Annotated[dict[str, Any], _help("JSON whose keys replace those of config.json.")] = {}
    generation_config: Annotated[
        Literal["auto", "vllm"],
        _help("auto takes sampling defaults from generation_config.json; vllm keeps the neutral ones."),
    ] = "auto"
    dtype: Annotated[Dtype, _help("auto is the checkpoint's, unless the chip is slow at it.")] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"], _help("fp8 halves the KV cache, at some cost in accuracy.")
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
    block_size: Annotated[Count, _help("Tokens in a page of the KV cache. Any size works.")] = 16
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], _help("Share of the GPU's memory to use; the KV cache fills it.")
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        Count | None, _help("Size of the KV cache, in place of that share. On a CPU the default is 2 GiB.")
    ] = None
    num_gpu_blocks_override: Annotated[Count | None, _help("Size of the KV cache in pages.")] = None
    enable_prefix_caching: Annotated[bool, _help("Reuse the cache of prompts that start alike.")] = True
    tensor_parallel_size: Annotated[Count, _help("GPUs that share each layer.")] = 1
    pipeline_parallel_size: Annotated[Count, _help("Groups of GPUs that each take a run of the layers.")] = 1
    data_parallel_size: Annotated[Count, _help("Copies of the model behind the one port.")] = 1
    enable_expert_parallel: Annotated[bool, _help("Give each tensor-parallel GPU whole experts, not slices.")] = False
    nnodes: Annotated[Count, _help("Hosts. Run the same command on each.")] = 1
    node_rank: Annotated[Annotated[int, Meta(ge=0)], _help("This host's number. Host 0 serves the requests.")] = 0
    master_addr: Annotated[str, _help("The address at which the others reach host 0.")] = "127.0.0.1"
    master_port: Annotated[Annotated[int, Meta(ge=1, le=65535)], _help("And the port.")] = 29501
    distributed_backend: Annotated[
        Literal["auto", "gloo"], _help("auto is RCCL on GPUs. gloo is slow, but lets ranks share a GPU.")
    ] = "auto"
    distributed_timeout_seconds: Annotated[
        Count | None, _help("How long a rank may be silent, stuck or missing, in place of the usual limits.")
    ] = None
    enforce_eager: Annotated[bool, _help("Capture no graphs.")] = False
    seed: Annotated[int, _help("Seeds the requests that bring no seed of their own.")] = 0
    max_logprobs: Annotated[Annotated[int, Meta(ge=0)], _help("Most logprobs a request may ask for.")] = 20
    chat_template: Annotated[
        str | None, _help("A Jinja file, or the template itself, in place of the model's chat template.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], _help("JSON of variables for the chat template. A request's own win.")
    ] = {}
    enable_auto_tool_choice: Annotated[
        bool, _help("Require a tool call parser. Without this, one is used if the model's format is known.")
    ] = False
    tool_call_parser: Annotated[str | None, _help("The format of tool calls. Default: the model's.")] = None
    reasoning_parser: Annotated[str | None, _help("The format of reasoning. Default: the model's.")] = None


def parse_options(values: dict[str, Any]) -> Options:
    values, names = without_foreign(values), Options.__struct_fields__
    for name in values.keys() - set(names):
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "`engine serve --help` lists the options."
        raise EngineError(f"Unknown option {name!r}. {hint}")
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error))
        problem = f"{found[2]}={values[found[2]]!r}: {found[1]}" if found else error
        raise EngineError(f"Invalid option {problem}. `engine serve --help` says what it takes.") from None
    if options.kv_cache_memory_bytes and options.num_gpu_blocks_override:
        raise EngineError("kv_cache_memory_bytes and num_gpu_blocks_override both size the cache. Give one.")
    if options.skip_tokenizer_init and options.tokenizer:
        raise EngineError("tokenizer names a tokenizer, and skip_tokenizer_init asks for none. Give one.")
    return options
