"""Looks `--speculative-config`'s method up among the plugins, checks its keys, and builds its drafter."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from engine.config.options import Options
from engine.config.speculative import SharedKeys, Speculation, refuse
from engine.model.checkpoint.source import Source
from engine.model.layers.base import Context, Layer
from engine.model.layers.config import Config
from engine.model.layers.model import Model
from engine.model.quantization.settings import Quantization
from engine.platform.registry import Registry
from engine.spec.drafter import Drafter, DrafterSetup, DraftMethod
from engine.utils.console import last_line
from engine.utils.errors import EngineError


@dataclass(frozen=True)
class PlannedDrafter:
    """A drafter in a plan."""

    plugin: str
    method: str
    drafter: Drafter
    drafts: int
    """The most draft tokens that a step verifies for a request."""
    most_rows: int | None
    """The most requests for which a step drafts, if the user set a limit."""
    checkpoint: str | None
    layers: list[Layer]
    """Those of the plan's layers that load from `checkpoint`."""

    @property
    def label(self) -> str:
        return _label(self.plugin, self.method)


@dataclass(frozen=True)
class DrafterChoice:
    """A method with its checked settings. The model is built between `configure` and `build`."""

    plugin: str
    method: DraftMethod
    own_options: Any
    drafts: int
    speculation: Speculation
    model_name: str
    registry: Registry

    def configure(self, context: Context) -> None:
        context.drafts = self.drafts
        context.wants_predictor = self.method.needs_predictor

    def build(self, model: Model, context: Context, architecture: str, tensors: Collection[str]) -> PlannedDrafter:
        """Adds the drafter's layers to the context's. `tensors` names what the model's checkpoint holds, if known."""
        name = self.method.name
        if self.method.needs_predictor:
            _require_predictor(model, self.model_name, architecture, tensors)
        checkpoint = self.speculation.model if self.method.takes_model else None
        config = None
        if checkpoint:
            config = Config(Source(checkpoint).read_config({}))
            quantization = Quantization(config.values.get("quantization_config"), (), self.registry.weight_formats())
            context = replace(context, quantization=quantization)
        first_layer = len(context.layers)
        with blaming(_label(self.plugin, name)):
            drafter = self.method.build(DrafterSetup(self.own_options, self.drafts, model, context, config))
            if not isinstance(drafter, Drafter):
                raise TypeError(f"`build` returned {type(drafter).__name__}, not a Drafter")
        if drafter.on_device and context.parallel.stages > 1:
            raise refuse(f"{name} does not draft across pipeline stages. Use --tensor-parallel-size alone.")
        layers = context.layers[first_layer:] if checkpoint else []
        most_rows = self.speculation.disable_by_batch_size
        return PlannedDrafter(self.plugin, name, drafter, self.drafts, most_rows, checkpoint, layers)


def choose_drafter(options: Options, registry: Registry) -> DrafterChoice | None:
    """None without speculative decoding."""
    speculation = options.speculation
    if not speculation:
        return None
    installed = {
        name: (plugin, method) for plugin, method in registry.drafters() for name in (method.name, *method.aliases)
    }
    if speculation.method not in installed:
        names = ", ".join(sorted({method.name for _, method in installed.values()}))
        skipped = [f"Plugin {name} was skipped: {why}." for name, why in registry.skipped.items()]
        advice = f'Set "method" to one of these: {names}.'
        raise refuse(" ".join([f"{speculation.method!r} is not supported.", advice, *skipped]))
    plugin, method = installed[speculation.method]
    names_checkpoint = speculation.model not in (None, method.name, *method.aliases)
    if names_checkpoint and not method.takes_model:
        raise refuse(f'{method.name} uses no other model, such as {speculation.model}. Leave "model" out.')
    if method.takes_model and not names_checkpoint:
        raise refuse(f'{method.name} has a checkpoint of its own. Name it as "model".')
    own_options = _read_own_keys(method, speculation.own_keys)
    drafts = speculation.num_speculative_tokens or method.default_num_speculative_tokens
    if not drafts:
        raise refuse(f'{method.name} needs "num_speculative_tokens". Try 3.')
    return DrafterChoice(plugin, method, own_options, drafts, speculation, options.model, registry)


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Turns what a drafter raises into an error that names its plugin."""
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{label}: {error}") from None
    except Exception as error:
        raise EngineError(f"{label} failed with {type(error).__name__}: {last_line(error)}") from error


def _label(plugin: str, method: str) -> str:
    return f"The drafter {method} of plugin {plugin}"


def _read_own_keys(method: DraftMethod, values: dict[str, Any]) -> Any:
    known = method.options_type.__struct_encode_fields__
    for key in sorted(values.keys() - known):
        nearest = difflib.get_close_matches(key, [*known, *SharedKeys.__struct_fields__], n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
        raise refuse(f"{key!r} is not supported by {method.name}. {hint}")
    try:
        return msgspec.convert(values, method.options_type)
    except msgspec.ValidationError as error:
        raise refuse(f"{error}. Correct it.") from None


def _require_predictor(model: Model, name: str, architecture: str, tensors: Collection[str]) -> None:
    advice = 'Use a checkpoint that has one, or another "method" in --speculative-config.'
    if not model.predictor:
        raise EngineError(f"{name} ({architecture}) has no multi-token-prediction layer. {advice}")
    weight = model.predictor.projection.name
    if tensors and not any(tensor.startswith(weight.removesuffix("weight")) for tensor in tensors):
        raise EngineError(f"{name} was saved without its multi-token-prediction layer: it lacks {weight}. {advice}")
