"""Runs the parts of `engine serve`'s start-up that can refuse its options or the checkpoint, and need no GPU."""

from pathlib import Path

import msgspec

from engine.cli.checking.setup import Setup
from engine.config.options import Options, ServerOptions
from engine.config.parallel import resolve_hosts
from engine.frontend.chat.catalog import pick_formats
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.text import load_text
from engine.frontend.tokenizer.loading import NoTokenizerError
from engine.model.checkpoint.generation import read_suggested
from engine.model.checkpoint.source import NotAtHandError, Source
from engine.model.layers.config import Config
from engine.planner.plan import Plan
from engine.platform.registry import Registry
from engine.server.listener import connection_settings
from engine.worker.loading import check_checkpoint

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")


def tensor_names(options: Options, source: Source) -> list[str] | None:
    """The names of the checkpoint's tensors. None if only its small files, such as config.json, are at hand."""
    if options.load_format == "dummy":
        return []
    folder = Path(source.name).expanduser()
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        return None
    try:
        return sorted(source.tensor_names(options.download_dir))
    except NotAtHandError:
        return None


def check_weights(setup: Setup, registry: Registry, plan: Plan, source: Source) -> bool:
    """Raises what a rank would, for the weights' headers. Returns whether those were at hand."""
    try:
        check_checkpoint(setup.options, Config(setup.config), registry, plan, source)
    except NotAtHandError:
        return False
    return True


def check_frontend(options: Options, settings: ServerOptions, source: Source, *, has_weights: bool) -> bool:
    """Raises what the server would. Returns whether the tokenizer was at hand."""
    resolve_hosts(options)
    connection_settings(settings)
    read_suggested(options, source.read_json("generation_config.json"))
    try:
        load_text(options, source)
    except NoTokenizerError:
        if options.tokenizer or has_weights:
            raise
        _check_without_tokenizer(options)
        return False
    return True


def _check_without_tokenizer(options: Options) -> None:
    if options.chat_template is None:  # the model's own template may show the tool call format
        options = msgspec.structs.replace(options, enable_auto_tool_choice=False)
        if not options.default_chat_template_kwargs:
            pick_formats(options, "")
            return
    from tokenizers import Tokenizer, models
    from transformers import TokenizersBackend  # takes seconds

    ChatTemplate(TokenizersBackend(tokenizer_object=Tokenizer(models.BPE())), options)
