"""A chat template that stands in for a publisher's, where that one is wrong or missing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FallbackTemplate:
    """Renders conversations with tool calls if the checkpoint's template garbles a second round of them.

    A plugin offers it through `engine_fallback_templates`.
    """

    tool_format: str
    """The name of the `ToolFormat` that it belongs to."""
    source: str
    """In Jinja. Besides the usual variables it gets `generation_prompt`, as the checkpoint's template writes it."""
    model_types: tuple[str, ...] = ()
    """It is also the whole template of a checkpoint that has none, and one of these as config.json's `model_type`."""
