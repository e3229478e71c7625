"""Loads the tokenizer and the chat template that the options name."""

from engine.config.options import Options
from engine.frontend.chat.catalog import missing_template, pick_formats
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source


def load_text(options: Options, source: Source) -> tuple[Tokenizer, ChatTemplate] | None:
    """The tokenizer and the chat template, or None with --skip-tokenizer-init. `source` is the model's."""
    model = source
    if options.tokenizer or options.tokenizer_revision:
        source = Source(options.tokenizer or options.model, options.tokenizer_revision)
    if options.skip_tokenizer_init:
        pick_formats(options, "")  # a wrong name is still an error
        return None
    tokenizer = Tokenizer(source)
    if not tokenizer.original.chat_template:
        tokenizer.original.chat_template = _other_template(source, model)
    return tokenizer, ChatTemplate(tokenizer.original, options)


def _other_template(source: Source, model: Source) -> str | None:
    """For a tokenizer without a chat template: the image processor's, or else one that a plugin offers."""
    template = source.read_json("chat_template.json").get("chat_template")
    if template and isinstance(template, str):
        return template
    return missing_template(model.read_json("config.json").get("model_type"))
