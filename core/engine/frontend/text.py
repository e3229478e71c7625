"""Loads the tokenizer and the chat template that the options name."""

from engine.config.options import Options
from engine.frontend.chat.catalog import pick_formats
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.model.checkpoint.source import Source


def load_text(options: Options, source: Source) -> tuple[Tokenizer, ChatTemplate] | None:
    """None with --skip-tokenizer-init. `source` is the model's."""
    if options.tokenizer or options.tokenizer_revision:
        source = Source(options.tokenizer or options.model, options.tokenizer_revision)
    if options.skip_tokenizer_init:
        pick_formats(options, "")  # a wrong name is still an error
        return None
    tokenizer = Tokenizer(source)
    if not tokenizer.original.chat_template:  # some models with images keep theirs only with their processor
        template = source.read_json("chat_template.json").get("chat_template")
        tokenizer.original.chat_template = template if isinstance(template, str) else None
    return tokenizer, ChatTemplate(tokenizer.original, options)
