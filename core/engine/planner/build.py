"""Builds one rank's layers, without weights or kernels: the model, its drafter and its vision tower."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from engine.config.options import Options
from engine.model.layers.base import Context, Layer
from engine.model.layers.config import Config
from engine.model.layers.model import Model
from engine.model.layers.parallel import Parallel
from engine.model.layers.pooling import PoolingModel
from engine.model.lora.attach import attach_lora
from engine.model.quantization.settings import Quantization, with_named_method
from engine.planner.drafter import PlannedDrafter, choose_drafter
from engine.planner.pooling import pooling_of
from engine.planner.vision import PlannedVision, ProcessorSettings, plan_vision
from engine.platform.registry import Registry
from engine.spec.architecture import Architecture
from engine.spec.cache_group import FULL
from engine.utils.errors import EngineError


class BuiltModel(NamedTuple):
    """One rank's layers, before any kernel is chosen for them."""

    model: Model
    context: Context
    speculation: PlannedDrafter | None
    vision: PlannedVision | None
    why_no_images: str | None


def build_model(
    options: Options,
    config: Config,
    registry: Registry,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    tensors: Collection[str] = (),
    parallel: Parallel | None = None,
    processor_settings: ProcessorSettings | None = None,
    *,
    headers_only: bool = False,
) -> BuiltModel:
    """Builds the model, its drafter and its vision tower. Without `parallel`, that is the whole model.

    With `headers_only`, a drafter's weights are not downloaded even if the hub supplies no header without them.
    """
    architecture = registry.architecture(config.architectures)
    drafter = choose_drafter(options, registry, reads_tensors=bool(tensors), headers_only=headers_only)
    method = with_named_method(options.quantization, config.values.get("quantization_config"))
    quantization = Quantization(method, tensors, registry.weight_formats())
    parallel = parallel or Parallel()
    context = Context(dtype, cache_dtype, options.block_size * parallel.dcp.size, quantization, parallel)
    context.pooling = pooling_of(config, architecture)
    if drafter:
        drafter.configure(context)
    vision = why_no_images = None
    try:
        with _blaming(architecture, registry):
            vision = plan_vision(options, architecture, config, context, processor_settings or {})
            _require_ops(vision.layers, registry)
    except EngineError as error:
        vision = None
        why_no_images = str(error).removesuffix(".")
    context.images = vision is not None
    context.adapters = options.enable_lora
    model = _build(architecture, config, context, registry)
    if vision and not (context.parallel.first_stage or model.reads_image_features):
        vision.leave_to_other_stages()
    if options.enable_lora:
        attach_lora(options, model, context)
    context.drafting = True
    speculation = drafter.build(model, context, architecture.name, tensors) if drafter else None
    _drop_other_stages_ends(context, model)
    _require_sharded_caches(context, architecture)
    return BuiltModel(model, context, speculation, vision, why_no_images)


def _require_sharded_caches(context: Context, architecture: Architecture) -> None:
    """With decode context parallelism, the full group's slots are those of a shard, for every layer in it."""
    for layer in context.layers:
        group = layer.cache_group
        if group and group.kind == FULL.kind and getattr(layer.spec, "dcp_size", 1) != context.parallel.dcp.size:
            raise EngineError(
                f"{architecture.name} has attention that cannot shard its cache, as sparse and compressed attention "
                "cannot. Leave out --decode-context-parallel-size. For more cache room, use --data-parallel-size with "
                "--enable-expert-parallel, or --pipeline-parallel-size."
            )


def _culprit(architecture: Architecture, registry: Registry) -> str:
    return f"Plugin {registry.owner_of(architecture)} could not build {architecture.name}"


@contextmanager
def _blaming(architecture: Architecture, registry: Registry) -> Iterator[None]:
    """Puts any mistake in an architecture's code down to its plugin."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        what = f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
        raise EngineError(f"{_culprit(architecture, registry)}: {what}") from error


def _require_ops(layers: list[Layer], registry: Registry) -> None:
    for spec in {layer.spec for layer in layers if layer.spec}:
        registry.op_for(spec)


def _build(architecture: Architecture, config: Config, context: Context, registry: Registry) -> Model:
    culprit = _culprit(architecture, registry)
    with _blaming(architecture, registry):
        model = architecture.build(config, context)
    if not isinstance(model, Model) or not all(hasattr(model, name) for name in ("embedding", "head", "max_length")):
        raise EngineError(f"{culprit}: it returned {model!r}, not a Model with an embedding, a head and a max_length.")
    if isinstance(model, PoolingModel) != bool(context.pooling):
        raise EngineError(f"{culprit}: it must return a PoolingModel if `context.pooling` is set, and only then.")
    try:
        _require_ops(context.layers, registry)
    except EngineError as error:
        raise EngineError(f"{culprit}. {error}") from None
    return model


def _drop_other_stages_ends(context: Context, model: Model) -> None:
    parallel = context.parallel
    if not parallel.first_stage and not (parallel.last_stage and model.head.tied_to):
        context.layers.remove(model.embedding)
    if not parallel.last_stage:
        context.layers.remove(model.head)
