"""Gives a model's linear layers slots for adapters, before it is planned."""

from engine.config.options import Options
from engine.model.layers.base import Context
from engine.model.layers.linear import Linear
from engine.model.layers.model import Model
from engine.model.lora.layer import TokenSlots, module_of
from engine.model.lora.names import has_suffix
from engine.utils.errors import EngineError


def attach_lora(options: Options, model: Model, context: Context) -> None:
    """Adds LoRA slots to the targeted linear layers. Call it before a drafter adds its own: they, and MTP, get none."""
    layers = context.layers[: context.layers.index(model.head)] if model.predictor else context.layers
    # A subclass, such as the head, may hold or use its weight in another way than PEFT's module does.
    linears = [layer for layer in layers if type(layer) is Linear and layer.takes_adapters]
    modules = {linear: [module_of(weight) for weight in linear.weights] for linear in linears}
    # Whether a shared expert runs as linear layers depends on the rank's shard of it.
    modules = {linear: names for linear, names in modules.items() if not any("expert" in name for name in names)}
    targets = options.lora_target_modules
    if context.parallel.stages == 1:
        _check_targets(targets, [name for names in modules.values() for name in names])
    token_slots = TokenSlots(options.max_loras, options.max_lora_rank, options.max_num_seqs)
    for linear, names in modules.items():
        if not targets or any(has_suffix(name, targets) for name in names):
            linear.add_lora(context, token_slots)


def _check_targets(targets: list[str], modules: list[str]) -> None:
    if not modules:
        raise EngineError("No layer of this model takes adapters. Merge them into it, and leave out --enable-lora.")
    for target in targets:
        if not any(has_suffix(module, [target]) for module in modules):
            known = ", ".join(sorted({module.rpartition(".")[2] for module in modules}))
            raise EngineError(f"--lora-target-modules: {target} takes no adapters in this model. Choose from: {known}.")
