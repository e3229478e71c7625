"""Decides whether a checkpoint generates or pools, and how it pools."""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.config.options import Options
from engine.config.pooling import PoolerConfig, Pooling, Task, asked_task, read_pooler_config
from engine.config.vllm_flags import flag
from engine.model.checkpoint.sentence_transformers import Modules
from engine.model.checkpoint.source import Source
from engine.model.checkpoint.textfile import read_text
from engine.model.layers.config import Config
from engine.platform.registry import Registry
from engine.spec.architecture import Architecture
from engine.utils.errors import EngineError

_KEY = "engine_pooling"
_ANSWERS = ("no", "yes")
_VERBS = {"generate": "generate text", "embed": "embed", "score": "score pairs"}


class _Keys(msgspec.Struct):
    """Those of config.json that vLLM and sentence-transformers read."""

    classifier_from_token: tuple[str, str] | None = None
    matryoshka_dimensions: tuple[Annotated[int, msgspec.Meta(ge=1)], ...] = ()
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


def with_pooling(
    values: dict[str, Any], options: Options, registry: Registry, source: Source, tensors: Collection[str]
) -> dict[str, Any]:
    """The keys of config.json, and for a model that pools one more, which `pooling_of` reads."""
    values = holding(values, None)
    config = Config(values)
    architecture = registry.architecture(config.architectures)
    task = asked_task(options.runner, options.task, options.convert)
    if task and task not in architecture.tasks:
        can = " or ".join(_VERBS[each] for each in architecture.tasks)
        raise EngineError(
            f"{architecture.name} cannot {_VERBS[task]}: it can only {can}. Leave out --runner, --task and --convert."
        )
    if options.runner == "pooling" and architecture.tasks == ("generate",):
        raise EngineError(f"{architecture.name} can only generate text. Leave out --runner pooling.")
    # sentence-transformers saves a language model without its head, and so without the prefix of its trunk.
    has_head = any(name.startswith(("model.", "lm_head.")) for name in tensors)
    if "generate" in architecture.tasks and options.runner != "pooling" and task in (None, "generate"):
        may_embed = not task and not has_head and "embed" in architecture.tasks
        if not (may_embed and "Pooling" in Modules(source)):
            if options.pooler_config:
                raise EngineError("This model generates text. Add --runner pooling, or leave out --pooler-config.")
            return values
    _refuse_options(options)
    pooling = _read(config, options, architecture, source, task, has_head)
    return holding(values, _overridden(pooling, read_pooler_config(options.pooler_config)))


def holding(values: dict[str, Any], pooling: Pooling | None) -> dict[str, Any]:
    """The keys of config.json, with `pooling` stored where `pooling_of` reads it. None removes that key."""
    others = {key: value for key, value in values.items() if key != _KEY}
    return others | {_KEY: msgspec.to_builtins(pooling)} if pooling else others


def pooling_of(config: Config, architecture: Architecture) -> Pooling | None:
    """None for a model that generates. With only a config.json, an architecture does the first of its tasks."""
    if _KEY in config.values:
        return msgspec.convert(config.values[_KEY], Pooling)
    task = architecture.tasks[0]
    if task == "generate":
        return None
    return Pooling(mode=architecture.pooling_mode, embeds=task == "embed", scores=task == "score")


def check_encoder(options: Options, config: Config) -> None:
    """Refuses the options that would do nothing for an encoder."""
    used = {
        "quantization": options.quantization and not config.values.get("quantization_config"),
        "kv_offloading_size": options.kv_offloading_bytes,
        "chat_template": options.chat_template,
    }
    if flags := [flag(name) for name, is_used in used.items() if is_used]:
        raise EngineError(f"An encoder cannot take {', '.join(flags)}. Leave that out.")


def _refuse_options(options: Options) -> None:
    used = {
        "pipeline_parallel_size": options.pipeline_parallel_size > 1,
        "speculative_config": options.speculation,
        "enable_lora": options.enable_lora,
    }
    if flags := [flag(name) for name, is_used in used.items() if is_used]:
        raise EngineError(f"A model that embeds or scores cannot take {', '.join(flags)}. Leave that out.")


def _read(
    config: Config, options: Options, architecture: Architecture, source: Source, task: Task | None, has_head: bool
) -> Pooling:
    keys, modules = config.read(_Keys), Modules(source)
    modules.check()
    is_language_model = "generate" in architecture.tasks
    tasks: set[Task] = {task} if task else {each for each in architecture.tasks if each != "generate"}
    if len(tasks) > 1:  # A reranker's files are often those of any language model, so it then does both.
        if "LogitScore" in modules or keys.classifier_from_token:
            tasks = {"score"}
        elif "Pooling" in modules or not has_head:
            tasks = {"embed"}

    answer_tokens = None
    if "score" in tasks and "LogitScore" in modules:
        answer_tokens = modules.answer_tokens()
    elif "score" in tasks and (is_language_model or keys.classifier_from_token):
        answer_tokens = _find_tokens(keys.classifier_from_token or _ANSWERS, options, source, needed=len(tasks) == 1)
        if not answer_tokens:
            tasks = {"embed"}

    transformer, settings = modules.transformer_settings(), modules.model_settings()
    has_module = "embed" in tasks and "Pooling" in modules
    activation = keys.sentence_transformers.get("activation_fn") or keys.sbert_ce_default_activation_function
    max_length = transformer.max_seq_length
    if max_length is None and "Transformer" in modules:  # newer releases keep it with the tokenizer
        limit = source.read_json("tokenizer_config.json").get("model_max_length")
        max_length = limit if isinstance(limit, int) and 0 < limit < 2**31 else None
    return Pooling(
        mode=modules.mode() if has_module else architecture.pooling_mode,
        embeds="embed" in tasks,
        scores="score" in tasks,
        normalize="Normalize" in modules or not has_module,
        sigmoid=bool(keys.classifier_from_token) or _is_sigmoid(settings.activation_fn or activation),
        dimensions=settings.truncate_dim,
        allowed_dimensions=keys.matryoshka_dimensions,
        max_length=max_length,
        lowercase=transformer.do_lower_case,
        default_prompt=settings.default_prompt,
        answer_tokens=answer_tokens,
        has_pair_template="LogitScore" in modules or options.chat_template is not None,
    )


def _is_sigmoid(activation: object) -> bool:
    name = str(activation or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise EngineError(f"The activation {activation} is not supported for scores. Use Sigmoid or Identity.")
    return name == "Sigmoid"


def _find_tokens(words: tuple[str, str], options: Options, source: Source, *, needed: bool) -> tuple[int, int] | None:
    from tokenizers import Tokenizer

    if options.tokenizer or options.tokenizer_revision:
        source = Source(options.tokenizer or options.model, options.tokenizer_revision)
    no = yes = None
    if path := source.find("tokenizer.json"):
        text = read_text(path)
        try:
            no, yes = map(Tokenizer.from_str(text).token_to_id, words)
        except Exception as error:  # tokenizers raises the base class
            raise EngineError(f"{path} does not load: {error}. Download it again.") from None
    if no is not None and yes is not None:
        return no, yes
    if needed:
        raise EngineError(
            f"To score, {source.name} needs a tokenizer.json with the tokens {words[0]!r} and {words[1]!r}. "
            "Name two others as classifier_from_token in --hf-overrides."
        )
    return None


def _overridden(pooling: Pooling, given: PoolerConfig) -> Pooling:
    if not pooling.embeds and (given.dimensions or given.normalize or given.mode not in (None, pooling.mode)):
        raise EngineError("This model scores pairs, so --pooler-config can only set use_activation.")
    changes = {
        "mode": given.mode,
        "dimensions": given.dimensions,
        "normalize": given.use_activation if given.normalize is None else given.normalize,
        "sigmoid": given.use_activation,
    }
    return replace(pooling, **{name: value for name, value in changes.items() if value is not None})
