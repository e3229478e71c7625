"""Picks the loader for a checkpoint's tokenizer files. Each ends in a transformers tokenizer backed by `tokenizers`."""

from typing import Any

from engine.model.checkpoint.source import Source
from engine.model.checkpoint.textfile import read_text
from engine.spec.tokenizer import TokenizerFormat
from engine.utils.errors import EngineError

_FIX = "Name another with --tokenizer, or serve token ids with --skip-tokenizer-init."


class NoTokenizerError(EngineError):
    """The checkpoint has no tokenizer files at all."""


def load_tokenizer(source: Source) -> Any:
    try:
        tokenizer = _load(source)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except EngineError:
        raise
    except Exception as error:  # tokenizers raises the base class
        cause = str(error).strip().rstrip(".")
        raise EngineError(f"The tokenizer of {source.name} does not load: {cause}. {_FIX}") from None
    return tokenizer


def _load(source: Source) -> Any:
    settings, config = source.read_json("tokenizer_config.json"), _read_config(source)
    plugin, custom = _plugin_format(settings, config) or ("", None)
    if custom and (path := source.find(custom.file)):
        template = source.find("chat_template.jinja")
        try:
            tokenizer = custom.build(path, settings, read_text(template) if template else None)
        except (ValueError, EngineError):  # the checkpoint's fault
            raise
        except Exception as error:
            raise ValueError(f"plugin {plugin} raised {error!r}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"plugin {plugin} built no TokenizersBackend for the format {custom.name}")
        return tokenizer
    if source.find("tekken.json"):
        return _load_tekken(source, settings)
    if source.find("tokenizer.json"):
        if custom or _is_mislabelled(source, settings):
            return _load_as_written(source, start_with_bos=bool(settings.get("add_bos_token")))
    elif source.find("tiktoken.model"):  # transformers would split the text with GPT-4's pattern
        raise EngineError(
            f"{source.name} has a tiktoken.model, which does not say how to split text, and its "
            f"tokenizer_config.json marks it as no kind that a plugin knows. Add a tokenizer.json. {_FIX}"
        )
    elif not any(map(source.find, ("tokenizer.model", "vocab.json", "vocab.txt"))):  # transformers would make one up
        raise NoTokenizerError(f"{source.name} has no tokenizer. {_FIX}")
    return _load_by_class(source, config)


def _plugin_format(settings: dict[str, Any], config: dict[str, Any]) -> tuple[str, TokenizerFormat] | None:
    """The first format of a plugin that matches the checkpoint, with the plugin's name."""
    from engine.platform.registry import Registry  # imports every plugin

    for plugin in Registry.load().plugins.values():
        try:
            for form in plugin.ask("engine_tokenizers"):
                if form.matches(settings, config):
                    return plugin.name, form
        except Exception as error:
            raise EngineError(f"Plugin {plugin.name} failed in engine_tokenizers: {error!r}. Uninstall it.") from None
    return None


def _read_config(source: Source) -> dict[str, Any]:
    try:
        return source.read_json("config.json")
    except EngineError:  # it only gives hints, and a repository named by --tokenizer need not have one
        return {}


def _is_mislabelled(source: Source, settings: dict[str, Any]) -> bool:
    """Whether a byte-level vocabulary names a SentencePiece class, which would drop every space."""
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return False
    decoder = source.read_json("tokenizer.json").get("decoder") or {}
    return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _load_tekken(source: Source, settings: dict[str, Any]) -> Any:
    """Loads a Tekken tokenizer without AutoTokenizer, which switches to mistral_common where that is installed."""
    options = {key: name for key, name in (("bos_token", "<s>"), ("eos_token", "</s>")) if not settings.get(key)}
    if not source.find("tokenizer.json"):
        if not source.read_json("tekken.json").get("special_tokens"):
            raise EngineError(
                f"The tekken.json of {source.name} is of an old kind that does not list its special tokens. "
                f"Add the model's tokenizer.json. {_FIX}"
            )
        options["vocab_file"] = str(source.find("tekken.json"))
    return _load_as_written(source, start_with_bos=settings.get("add_bos_token") is not False, **options)


def _load_as_written(source: Source, *, start_with_bos: bool, **options: str) -> Any:
    from transformers import TokenizersBackend  # takes seconds

    tokenizer = TokenizersBackend.from_pretrained(source.location, revision=source.revision, **options)
    # transformers ignores the setting when there is a tokenizer.json, and some of those add no BOS of their own.
    if start_with_bos and tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        tokenizer.add_bos_token = True
    return tokenizer


def _load_by_class(source: Source, config: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # Only these fields pick the class. Given the whole file, transformers would also validate the model's settings.
    kind = config.get("model_type")
    hints = CONFIG_MAPPING[kind]() if kind in CONFIG_MAPPING else PreTrainedConfig()
    hints.name_or_path, hints.tokenizer_class = source.name, config.get("tokenizer_class")
    return AutoTokenizer.from_pretrained(
        source.location, revision=source.revision, config=hints, trust_remote_code=False
    )
