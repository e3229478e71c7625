"""Runs the parts of `engine serve`'s start-up that can refuse its options or the checkpoint, and need no GPU."""

from pathlib import Path

import msgspec

from engine.config.options import Options, ServerOptions
from engine.config.parallel import resolve_hosts
from engine.frontend.chat.catalog import pick_formats
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.text import load_text
from engine.frontend.tokenizer.loading import NoTokenizerError
from engine.model.checkpoint.generation import read_suggested
from engine.model.checkpoint.source import Source
from engine.server.listener import connection_settings

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")


def has_weights(source: Source) -> bool:
    """False for a folder with only a checkpoint's small files, which stands in for the checkpoint."""
    folder = Path(source.name).expanduser()
    return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def check_frontend(options: Options, settings: ServerOptions, source: Source) -> list[str]:
    """Raises what the server would. Returns the names of what was not at hand to be checked."""
    resolve_hosts(options)
    connection_settings(settings)
    read_suggested(options, source.read_json("generation_config.json"))
    try:
        load_text(options, source)
    except NoTokenizerError:
        if options.tokenizer or has_weights(source):
            raise
        _check_without_tokenizer(options)
        return ["tokenizer"]
    return []


def _check_without_tokenizer(options: Options) -> None:
    if options.chat_template is None:  # the model's own template may show the tool call format
        options = msgspec.structs.replace(options, enable_auto_tool_choice=False)
        if not options.default_chat_template_kwargs:
            pick_formats(options, "")
            return
    from tokenizers import Tokenizer, models
    from transformers import TokenizersBackend  # takes seconds

    ChatTemplate(TokenizersBackend(tokenizer_object=Tokenizer(models.BPE())), options)
