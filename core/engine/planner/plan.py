"""Everything that is decided before a weight is read. Making a plan does not touch the device."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.config.options import Options
from engine.config.parallel import spreads_experts
from engine.config.pooling import Pooling
from engine.model.layers.base import Layer
from engine.model.layers.config import Config
from engine.model.layers.embedding import Head
from engine.model.layers.model import Model
from engine.model.layers.moe import Moe
from engine.model.layers.parallel import ContextRanks, Parallel, Replicas
from engine.model.layers.pooling import PoolingModel
from engine.planner.build import build_model
from engine.planner.drafter import PlannedDrafter
from engine.planner.operation import Operation
from engine.planner.pooling import check_encoder, pooling_of
from engine.planner.ranking import rank
from engine.planner.tuning import table
from engine.planner.vision import NO_TOWER, PlannedVision, ProcessorSettings, only_text, wants_vision
from engine.platform.placement import Placement
from engine.platform.registry import REFERENCE, Plugin, Registry
from engine.spec.cache_group import STATE, CacheGroup
from engine.spec.kernel import Kernel, Spec, dtype_name
from engine.spec.target import Toolchain
from engine.utils.console import size
from engine.utils.errors import EngineError

# Below this size, activations need no 64-bit offsets, and Triton's AMD back end needs no second build.
_LARGEST_ACTIVATION = 2**31 - 1
_STATE_SHARE = 0.5  # of the memory that the weights leave; the rest is for the KV cache
_CPU_STATE_BYTES = 2 * 2**30
_MOST_VERIFIED = 256  # tokens in a step; with more, arithmetic and not the weights sets its time


@dataclass
class Plan:
    """One rank's model without its weights, the kernel for each of its operations, and the limits of a step."""

    placement: Placement
    parallel: Parallel
    backend: str
    architecture: str
    dtype: torch.dtype
    model: Model
    layers: list[Layer]
    """The layers that steps run: the model's and the drafter's."""
    operations: dict[Spec, Operation]
    """Each spec's ranked kernels, the vision tower's included."""
    max_length: int
    page_size: int
    max_num_seqs: int
    """The most requests that run at once."""
    snapshots: int
    """Slots for saved recurrent states, after the one that each running request has."""
    token_budget: int
    """max_num_batched_tokens"""
    enforce_eager: bool
    notes: list[str]
    speculation: PlannedDrafter | None = None
    graph_fault: str | None = None
    """What start-up has found wrong with graphs on this machine."""
    loaded_attributes: dict[Layer, set[str]] = field(default_factory=dict)
    """The names of the attributes that `load` added to each layer. Level 2 sleep deletes them."""
    offloads: bool = False
    """Whether the prefix cache has a host tier."""
    vision: PlannedVision | None = None
    why_no_images: str | None = NO_TOWER
    """None if it has `vision`."""
    pooling: Pooling | None = None
    """None if the model generates text."""
    toolchains: dict[str, Toolchain] = field(default_factory=dict)
    """The compiler of each plugin that may supply kernels, by plugin name."""

    def compiler_version(self, plugin: str) -> str:
        """The version of what compiles this plugin's kernels: its own toolchain, or else the family's."""
        family = self.placement.family
        toolchain = self.toolchains.get(plugin) or (family.toolchain if family else None)
        return toolchain.version if toolchain else ""

    @property
    def is_encoder(self) -> bool:
        return _is_encoder(self.model)

    @property
    def logits_size(self) -> int:
        """The width of the head's result. For a pooling model, that is its vector."""
        return self.model.head.size if isinstance(self.model, PoolingModel) else self.vocab_size

    @property
    def tower_layers(self) -> list[Layer]:
        return self.vision.layers if self.vision else []

    @property
    def weight_bytes(self) -> int:
        return sum(layer.nbytes for layer in (*self.layers, *self.tower_layers))

    @property
    def step_specs(self) -> list[Spec]:
        """The specs of the operations that steps run, each once."""
        return list(dict.fromkeys(filter(None, [*(layer.spec for layer in self.layers), self.sampling])))

    @property
    def spread_layers(self) -> list[Moe]:
        """The layers whose experts the replicas divide, in the order in which a step runs them."""
        return [layer for layer in self.layers if isinstance(layer, Moe) and layer.is_spread]

    @property
    def head_specs(self) -> set[Spec]:
        """The specs of the model's LM head and the drafter's, which run only on the rows that have logits."""
        return {layer.spec for layer in (self.model.head, *self.layers) if isinstance(layer, Head)}

    @property
    def unsplit_tokens(self) -> int:
        """The most tokens that must be in one step together: those of a picture that attends both ways, or 0."""
        return self.vision.max_features if self.vision and not self.model.splits_images else 0

    def serve_only_text(self, reason: str) -> None:
        """Gives up the vision tower."""
        self.vision = None
        self.why_no_images = reason
        self.operations = {spec: self.operations[spec] for spec in self.step_specs}

    @property
    def drafts(self) -> int:
        return self.speculation.drafts if self.speculation else 0

    @property
    def verified_rows(self) -> int:
        """The most requests in a step that verifies drafts."""
        if not self.speculation:
            return 0
        fitting = min(self.token_budget, _MOST_VERIFIED) // (1 + self.drafts)
        return min(self.max_num_seqs, fitting, self.speculation.most_rows or fitting)

    @property
    def max_logits(self) -> int:
        """The most rows of logits that a step has."""
        return max(self.max_num_seqs, self.verified_rows * (1 + self.drafts))

    @property
    def block_bytes(self) -> dict[CacheGroup, int]:
        """By cache group: the size of one block, or of one state, over all of this rank's layers."""
        sizes: dict[CacheGroup, int] = {}
        for layer in self.layers:
            if layer.cache_group and layer.spec:
                sizes[layer.cache_group] = sizes.get(layer.cache_group, 0) + layer.cache_bytes(self.kernel(layer.spec))
        return dict(sorted(sizes.items()))

    @property
    def host_bytes(self) -> int:
        """The weights that this rank keeps in the host's memory. They are not in `weight_bytes`."""
        return sum(layer.host_bytes for layer in self.layers)

    def kernel(self, spec: Spec) -> Kernel[Any]:
        """What the layers with this spec call."""
        return self.operations[spec].kernel

    @property
    def vocab_size(self) -> int:
        return self.model.embedding.vocab_size

    @property
    def sampling(self) -> Any:
        """The spec of the sampler. None for a pooling model."""
        return self.model.sampling

    @property
    def sampler(self) -> Any:
        return self.kernel(self.sampling)

    @property
    def why_eager(self) -> str | None:
        """Why decode and verify steps cannot run as graphs. None if they can."""
        if self.placement.device.type == "cpu":
            return "this is a CPU"
        if self.enforce_eager:
            return "--enforce-eager"
        if self.graph_fault:
            return self.graph_fault
        if self.backend == "gloo" and (self.parallel.size > 1 or self.spread_layers):
            return "gloo cannot be captured"
        for operation in self._model_operations:
            for phase, candidate in operation.assignment.items():
                if phase != "prefill" and not candidate.kernel.capturable:
                    return f"{candidate.label} cannot be captured"
        return None

    @property
    def why_eager_prefill(self) -> str | None:
        """Why the model and its kernels cannot take a captured prefill, whatever the device. None if they can."""
        if not self.model.captures_prefill:
            return f"{self.architecture} is not captured with prompt tokens"
        for operation in self._model_operations:
            if not (operation.kernel.capturable and operation.kernel.captures_prefill):
                return f"{operation.label} is not captured with prompt tokens"
        return None

    @property
    def _model_operations(self) -> list[Operation]:
        return [self.operations[spec] for spec in self.step_specs if spec != self.sampling]


def _is_encoder(model: Model) -> bool:
    return isinstance(model, PoolingModel) and model.is_encoder


def launched_variants(plan: Plan, spec: Spec) -> list[int]:
    """The variants of an operation's kernel that a step, or a picture, can reach."""
    if any(layer.spec == spec for layer in plan.tower_layers):
        return list(plan.kernel(spec).variants)
    return [count for count in plan.kernel(spec).variants if count <= most_tokens(plan, spec)]


def most_tokens(plan: Plan, spec: Spec) -> int:
    """The most that a step gives one call of an operation."""
    most = plan.max_logits if spec in plan.head_specs else plan.token_budget
    return most * max((layer.token_factor for layer in plan.layers if layer.spec == spec), default=1)


def parallel_for(options: Options, rank: int) -> Parallel:
    """A rank's place in its tensor-parallel group, its pipeline, and among replicas with spread experts."""
    group, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    place = (rank % group, group, rank // group % stages, stages)
    parallel = Parallel(*place, options.enable_expert_parallel, custom_all_reduce=not options.disable_custom_all_reduce)
    parallel.dcp = ContextRanks(rank % options.decode_context_parallel_size, options.decode_context_parallel_size)
    if spreads_experts(options):
        parallel.replicas = Replicas(rank // group, options.data_parallel_size)
    return parallel


def make_plan(
    options: Options,
    config: Config,
    registry: Registry,
    placement: Placement,
    tensors: Collection[str] = (),
    parallel: Parallel | None = None,
    processor_settings: ProcessorSettings | None = None,
) -> Plan:
    """Plans one rank. `tensors` names what the checkpoint holds, if known, which settles what is quantized."""
    notes = [*placement.notes, *(f"Skipped plugin {name}: {why}." for name, why in registry.skipped.items())]
    architecture = registry.architecture(config.architectures)
    family = placement.family.family if placement.family else None
    dtype = _choose_dtype(options, config, placement, notes, pools=bool(pooling_of(config, architecture)))
    cache_dtype = dtype if options.kv_cache_dtype == "auto" else family.fp8 if family else torch.float8_e4m3fn
    only_checks = placement.device.type == "meta"
    built = build_model(
        options, config, registry, dtype, cache_dtype, tensors, parallel, processor_settings, headers_only=only_checks
    )
    model, context, speculation, vision, why_no_images = built
    if why_no_images and wants_vision(options, architecture):
        notes.append(only_text(why_no_images))
    if options.enable_expert_parallel and options.data_parallel_size > 1:
        notes += _why_experts_are_copied(options, context.layers)
    if options.max_model_len and options.max_model_len > model.max_length:
        raise EngineError(
            f"--max-model-len {options.max_model_len} is more than the {model.max_length} positions that "
            "config.json allows. Lower it, or turn on the model's rope scaling with --hf-overrides."
        )

    layers = [*context.layers, *(vision.layers if vision else ())]
    specs = dict.fromkeys(filter(None, [*(layer.spec for layer in layers), model.sampling]))
    plugins = _kernel_plugins(options, registry, placement, notes)
    tuned = table.Tuned.load(placement.target, registry)
    if tuned.problem:
        notes.append(f"No tuned settings are used. {tuned.problem}")
    operations = {spec: rank(spec, placement.target, plugins, registry, tuned) for spec in specs}

    on_cpu = placement.device.type == "cpu"
    widest = max(layer.token_bytes for layer in context.layers if not isinstance(layer, Head))
    wanted_budget = options.max_num_batched_tokens or (2048 if on_cpu else 8192)
    if vision and not model.splits_images and wanted_budget < vision.max_features:
        wanted_budget = vision.max_features
        notes.append(f"Raised --max-num-batched-tokens to {wanted_budget}: a picture's tokens must share a step.")
    trained_length = context.pooling.max_length if context.pooling else None
    max_length = options.max_model_len or min(trained_length or model.max_length, model.max_length)
    if _is_encoder(model) and wanted_budget < max_length:
        wanted_budget = max_length
        notes.append(f"Raised --max-num-batched-tokens to {wanted_budget}: an encoder takes each prompt whole.")
    budget = _capped("--max-num-batched-tokens", wanted_budget, widest, notes)
    if _is_encoder(model):
        check_encoder(options, config)
        max_length = min(max_length, budget)
    if budget <= context.drafts:
        raise EngineError(
            f"A step of {budget} tokens cannot verify {context.drafts} drafts. Raise --max-num-batched-tokens."
        )
    logits_bytes = 4 * model.embedding.vocab_size
    max_num_seqs = _capped("--max-num-seqs", min(options.max_num_seqs, budget), logits_bytes, notes)

    weight_bytes = sum(layer.nbytes for layer in context.layers)  # the tower may yet be given up
    snapshots = 0
    if each_state := state_bytes(context.layers, operations):
        spare = options.gpu_memory_utilization * placement.target.memory_bytes / placement.sharers - weight_bytes
        slots = int(_CPU_STATE_BYTES if on_cpu else _STATE_SHARE * spare) // each_state
        snapshots = min(max(slots // 4, 2), max(max_num_seqs, 16)) if options.enable_prefix_caching else 0
        if max_num_seqs > (most := max(slots - snapshots, 1)):
            notes.append(
                f"Lowered --max-num-seqs from {max_num_seqs} to {most}: each holds {size(each_state)} of state."
            )
            max_num_seqs = most
    return Plan(
        placement=placement,
        parallel=context.parallel,
        backend="gloo" if on_cpu or options.distributed_backend == "gloo" else "nccl",
        architecture=architecture.name,
        dtype=context.dtype,
        model=model,
        layers=context.layers,
        operations=operations,
        max_length=max_length,
        page_size=context.page_size,
        max_num_seqs=max_num_seqs,
        snapshots=snapshots,
        token_budget=budget,
        enforce_eager=options.enforce_eager,
        notes=notes,
        speculation=speculation,
        offloads=options.kv_offloading_bytes > 0,
        vision=vision,
        why_no_images=why_no_images,
        pooling=context.pooling,
        toolchains={each.name: each.toolchain for each in plugins if each.toolchain},
    )


def _why_experts_are_copied(options: Options, layers: list[Layer]) -> list[str]:
    experts = [layer for layer in layers if isinstance(layer, Moe)]
    if not experts or any(layer.is_spread for layer in experts):
        return []
    reason = "they outnumber the experts" if spreads_experts(options) else "there are pipeline stages"
    return [f"Each replica holds all experts. They are not spread over all ranks, because {reason}."]


def _kernel_plugins(options: Options, registry: Registry, placement: Placement, notes: list[str]) -> list[Plugin]:
    """The plugins that are asked for kernels: the chosen family, and those without a family that can run here."""
    plugins = []
    for plugin in registry.plugins.values():
        if plugin.name == REFERENCE or plugin is placement.family:
            plugins.append(plugin)
        elif plugin.family or options.plugin == REFERENCE:
            continue
        elif not plugin.toolchain:
            plugins.append(plugin)
        elif placement.device.type == "cpu" and not plugin.toolchain.interpreted:
            continue
        elif problem := plugin.toolchain.problem(placement.target):
            notes.append(f"The kernels of plugin {plugin.name} are not used. {problem}")
        else:
            plugins.append(plugin)
    return plugins


def state_bytes(layers: list[Layer], operations: dict[Spec, Operation]) -> int:
    """The size of one request's recurrent state."""
    stateful = [layer for layer in layers if layer.cache_group == STATE]
    return sum(layer.cache_bytes(operations[layer.spec].kernel) for layer in stateful if layer.spec)


def _capped(flag: str, wanted: int, bytes_each: int, notes: list[str]) -> int:
    most = _LARGEST_ACTIVATION // bytes_each
    if wanted > most:
        notes.append(f"Lowered {flag} from {wanted} to {most}, to keep each activation under 2 GiB.")
    return min(wanted, most)


def _choose_dtype(
    options: Options, config: Config, placement: Placement, notes: list[str], *, pools: bool
) -> torch.dtype:
    family = placement.family.family if placement.family else None
    on_cpu = placement.device.type == "cpu"
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        if family and dtype not in family.dtypes:
            notes.append(f"This GPU is slow at {dtype_name(dtype)}; {dtype_name(family.dtypes[0])} is faster.")
        return dtype
    if on_cpu:
        return torch.float16 if family else torch.float32
    fast = family.dtypes if family else (torch.bfloat16, torch.float16)
    if pools and config.dtype in (None, torch.float32) and torch.float16 in fast:
        return torch.float16  # three more bits than bf16, and similarities are compared closely
    return config.dtype if config.dtype and config.dtype in fast else fast[0]
