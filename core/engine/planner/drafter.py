"""Looks `--speculative-config`'s method up among the plugins, checks its keys, and builds its drafter."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from engine.config.options import Options
from engine.config.speculative import MAX_SPECULATIVE_TOKENS, SharedKeys, Speculation, refuse
from engine.model.checkpoint.source import NotAtHandError, Source
from engine.model.layers.base import Context, Layer
from engine.model.layers.config import Config
from engine.model.layers.decoder import Decoder
from engine.model.layers.model import Model
from engine.model.quantization.settings import Quantization, with_named_method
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
    checkpoint: Source | None
    layers: list[Layer]
    """Those of the plan's layers that load from `checkpoint`."""

    @property
    def label(self) -> str:
        return _label(self.plugin, self.method)


class _Checkpoint(NamedTuple):
    """A drafter's own checkpoint, before any weight is read."""

    source: Source
    config: Config
    tensors: Collection[str]
    """Empty if they are not known."""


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
    checkpoint: _Checkpoint | None

    def configure(self, context: Context) -> None:
        context.drafts = self.drafts
        context.wants_predictor = self.method.needs_predictor

    def build(self, model: Model, context: Context, architecture: str, tensors: Collection[str]) -> PlannedDrafter:
        """Adds the drafter's layers to the context's. `tensors` names what the model's checkpoint holds, if known."""
        name = self.method.name
        if self.method.needs_predictor:
            _require_predictor(model, self.model_name, architecture, tensors)
        source, config, own_tensors = self.checkpoint or (None, None, ())
        first_layer = len(context.layers)
        with blaming(_label(self.plugin, name)):
            if config:
                values = with_named_method(self.speculation.quantization, config.values.get("quantization_config"))
                quantization = Quantization(values, own_tensors, self.registry.weight_formats())
                context = replace(context, quantization=quantization, wants_predictor=False, images=False)
            setup = DrafterSetup(self.own_options, self.drafts, model, context, config, self._build_model)
            drafter = self.method.build(setup)
            if not isinstance(drafter, Drafter):
                raise TypeError(f"`build` returned {type(drafter).__name__}, not a Drafter")
            _check_aux_layers(drafter, model, architecture)
        model.captures_prefill &= drafter.captures_prefill
        if drafter.on_device and context.parallel.stages > 1:
            raise refuse(f"{name} does not draft across pipeline stages. Use --tensor-parallel-size alone.")
        layers = context.layers[first_layer:] if source else []
        most_rows = self.speculation.disable_by_batch_size
        return PlannedDrafter(self.plugin, name, drafter, self.drafts, most_rows, source, layers)

    def _build_model(self, config: Config, context: Context) -> Model:
        model: Model = self.registry.architecture(config.architectures).build(config, context)
        return model


def choose_drafter(
    options: Options, registry: Registry, *, reads_tensors: bool, headers_only: bool
) -> DrafterChoice | None:
    """None without speculative decoding. With `reads_tensors`, the names in a drafter's checkpoint are looked up."""
    speculation = options.speculation
    if not speculation:
        return None

    def read(name: str) -> _Checkpoint:
        with blaming("--speculative-config"):
            source = Source(name, speculation.revision, headers_only=headers_only)
            config = Config(source.read_config({}))
            with suppress(NotAtHandError):
                return _Checkpoint(source, config, source.tensor_names(options.download_dir) if reads_tensors else ())
            return _Checkpoint(source, config, ())

    installed = {
        name: (plugin, method) for plugin, method in registry.drafters() for name in (method.name, *method.aliases)
    }
    name = speculation.method
    model = speculation.model
    if model in installed:  # vLLM also takes a method's name as the model
        name = name or model
        model = None
    checkpoint = None
    if not name and model == options.model:
        name = "mtp"
    elif not name and model:
        checkpoint = read(model)
        name = _recognize(checkpoint, registry)
    if name not in installed:
        raise refuse(f"{name!r} is not supported. {_choices(registry)}")
    plugin, method = installed[name]
    own_options = _read_own_keys(method, speculation.own_keys)
    drafts = speculation.num_speculative_tokens
    if method.takes_model:
        if not model:
            raise refuse(f'{method.name} has a checkpoint of its own. Name it as "model".')
        checkpoint = checkpoint or read(model)
        with blaming(_label(plugin, method.name)):
            drafts = drafts or method.suggested_num_speculative_tokens(checkpoint.config)
    elif model not in (None, options.model):
        raise refuse(f'{method.name} uses no other model, such as {model}. Leave "model" out.')
    elif speculation.revision or speculation.quantization:
        raise refuse(f'{method.name} has no checkpoint of its own. Leave "revision" and "quantization" out.')
    drafts = drafts or method.default_num_speculative_tokens
    if not drafts:
        raise refuse(f'{method.name} needs "num_speculative_tokens". Try 3.')
    drafts = min(drafts, MAX_SPECULATIVE_TOKENS)
    return DrafterChoice(plugin, method, own_options, drafts, speculation, options.model, registry, checkpoint)


def _recognize(checkpoint: _Checkpoint, registry: Registry) -> str:
    """The name of a checkpoint's method. Other plugins are asked before the bundled ones."""
    for plugin, method in reversed(registry.drafters()):
        with blaming(_label(plugin, method.name)):
            if method.takes_model and method.recognizes(checkpoint.config, checkpoint.tensors):
                return method.name
    raise refuse(f"no method recognises {checkpoint.source.name}. {_choices(registry)}")


def _choices(registry: Registry) -> str:
    names = ", ".join(sorted({method.name for _, method in registry.drafters()}))
    skipped = [f"Plugin {name} was skipped: {why}." for name, why in registry.skipped.items()]
    return " ".join([f'Set "method" to one of these: {names}.', *skipped])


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


def _check_aux_layers(drafter: Drafter, model: Model, architecture: str) -> None:
    if not drafter.aux_layers:
        return
    if not isinstance(model, Decoder):
        raise EngineError(f'it reads hidden states between blocks, which {architecture} lacks. Use another "method".')
    if not all(0 <= blocks <= model.num_blocks for blocks in drafter.aux_layers):
        raise EngineError(
            f"it reads the hidden states after {list(drafter.aux_layers)} layers, and the model has "
            f"{model.num_blocks}. Use a drafter that was trained for this model."
        )


def _require_predictor(model: Model, name: str, architecture: str, tensors: Collection[str]) -> None:
    advice = 'Use a checkpoint that has one, or another "method" in --speculative-config.'
    if not model.predictor:
        raise EngineError(f"{name} ({architecture}) has no multi-token-prediction layer. {advice}")
    weight = model.predictor.projection.name
    if tensors and not any(tensor.startswith(weight.removesuffix("weight")) for tensor in tensors):
        raise EngineError(f"{name} was saved without its multi-token-prediction layer: it lacks {weight}. {advice}")
