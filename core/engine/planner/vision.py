"""Plans a model's vision tower, or finds the reason to serve only text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine.config.options import Options
from engine.model.checkpoint.source import Source
from engine.model.layers.base import Context, Layer
from engine.model.layers.config import Config
from engine.model.layers.parallel import Parallel
from engine.model.layers.tower import Tower
from engine.model.quantization.settings import Quantization
from engine.spec.architecture import Architecture
from engine.spec.vision import ImageProcessor
from engine.utils.errors import EngineError

NO_TOWER = "this model has no vision tower that the engine can run"
_RECENT_FEATURES = 8192  # that the encoder cache holds at least, besides the largest picture

ProcessorSettings = dict[str, Any] | str
"""The keys of the checkpoint's processor files, or why those cannot be read."""


@dataclass
class PlannedVision:
    """One rank's vision tower, and the sizes that follow from its largest picture."""

    processor: ImageProcessor
    tower: Tower | None
    """None on a pipeline stage that does not need it."""
    layers: list[Layer]
    whole: bool
    """Whether each tensor-parallel rank has all of it, and encodes a share of the pictures."""
    max_features: int
    peak_bytes: int

    def cache_slots(self, token_budget: int) -> int:
        """The number of features in the encoder cache."""
        return self.max_features + max(token_budget, _RECENT_FEATURES)

    def leave_to_other_stages(self) -> None:
        self.tower = None
        self.layers = []
        self.peak_bytes = 0


def only_text(reason: str) -> str:
    """The warning for a tower that is not used."""
    return f"Serving only text, and no images: {reason}."


def wants_vision(options: Options, architecture: Architecture) -> bool:
    return bool(architecture.vision and options.max_images)


def plan_vision(
    options: Options, architecture: Architecture, config: Config, context: Context, settings: ProcessorSettings
) -> PlannedVision:
    """Builds the tower, apart from the context's other layers. Raises an EngineError with the reason not to."""
    if not architecture.vision:
        raise EngineError(NO_TOWER)
    if not options.max_images:
        flag = "--language-model-only" if options.language_model_only else "a --limit-mm-per-prompt of 0 images"
        raise EngineError(f"the engine was started with {flag}")
    if isinstance(settings, str):
        raise EngineError(settings)
    processor = architecture.vision.processor(config, settings, options.mm_processor_kwargs)
    whole = options.mm_encoder_tp_mode == "data"
    own = replace(context, layers=[], parallel=Parallel() if whole else context.parallel)
    if not config.values.get("quantization_config"):  # --quantization fp8 is for the text model
        own.quantization = Quantization(None, context.quantization.held)
    tower = architecture.vision.tower(config, own, processor)
    if context.quantization.held:
        wanted = (part.name for layer in own.layers for part in layer.stored if not part.optional)
        if missing := next((name for name in wanted if not context.holds(name)), None):
            raise EngineError(f"the checkpoint lacks tensors of its vision tower, such as {missing}")
    grid = processor.largest().grid
    return PlannedVision(processor, tower, own.layers, whole, processor.num_features(grid), tower.peak_bytes(grid))


def read_processor_settings(source: Source) -> Mapping[str, Any]:
    """The keys of a checkpoint's processor files, on one level. Empty if it has none."""
    settings = source.read_json("preprocessor_config.json") | source.read_json("processor_config.json")
    nested = settings.pop("image_processor", None)  # transformers 5 saves both in one file
    return settings | nested if isinstance(nested, dict) else settings


def processor_settings_if_wanted(options: Options, architecture: Architecture, source: Source) -> ProcessorSettings:
    """`read_processor_settings`, if there is a use for them. A text model's start asks the hub for no such file."""
    if not wants_vision(options, architecture):
        return {}
    try:
        return dict(read_processor_settings(source))
    except EngineError as error:
        return str(error)
