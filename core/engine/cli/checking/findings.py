"""Makes every rank's plan, sees whether it fits, and compiles it."""

from dataclasses import dataclass, field

from engine.cli.checking import fit, preflight
from engine.cli.checking.builds import compile_ranks
from engine.cli.checking.layouts import FEW_CONTEXTS, Layout, compare
from engine.cli.checking.setup import Setup
from engine.config.options import Options, ServerOptions
from engine.config.parallel import count_ranks, ranks_in_step
from engine.model.checkpoint.source import Source
from engine.model.layers.config import Config
from engine.planner.operation import Operation
from engine.planner.plan import Plan
from engine.planner.pooling import with_pooling
from engine.planner.vision import processor_settings_if_wanted
from engine.platform.placement import ready_toolchain
from engine.platform.registry import Registry
from engine.spec.kernel import Spec
from engine.spec.target import Build
from engine.utils.errors import EngineError
from engine.worker.cache_sizes import fit_max_length
from engine.worker.loading import tower_problem


@dataclass
class Findings:
    """The outcome of `engine check`."""

    options: Options
    plans: list[Plan]
    """By rank, of those that step together."""
    unchecked: list[str]
    """The parts of the checkpoint that were not at hand."""
    kv_tokens: int = 0
    kv_bytes: int = 0
    host_kv_tokens: int = 0
    context: int = 0
    problem: str | None = None
    """Why it does not fit, or else why no kernel compiles."""
    nearest: list[fit.Change] = field(default_factory=list)
    quantized: str | None = None
    """The weight format in which a model that does not fit would."""
    layouts: list[Layout] = field(default_factory=list)
    """For a model that fits poorly on several GPUs."""
    builds: dict[Spec, list[Build]] = field(default_factory=dict)
    launches: dict[int, int] = field(default_factory=dict)

    @property
    def fullest(self) -> Plan:
        return max(self.plans, key=lambda plan: plan.weight_bytes)

    @property
    def host_bytes(self) -> int:
        """The weights that one replica keeps in host memory."""
        return sum(plan.host_bytes for plan in self.plans if not plan.parallel.replicas.rank)

    @property
    def fits(self) -> bool:
        return self.context > 0

    @property
    def operations(self) -> list[Operation]:
        return list({spec: each for plan in self.plans for spec, each in plan.operations.items()}.values())


def check(options: Options, settings: ServerOptions, card: str) -> Findings:
    if options.device == "cpu":
        raise EngineError("--gpu names the card to check for. Leave out --device cpu.")
    source, registry = Source(options.model, options.revision, headers_only=True), Registry.load()
    config, tensors = source.read_config(options.hf_overrides), preflight.tensor_names(options, source)
    config = with_pooling(config, options, registry, source, tensors or ())
    processor = processor_settings_if_wanted(options, registry.architecture(Config(config).architectures), source)
    setup, unchecked = Setup(options, card, config, tensors or [], processor_settings=processor), []
    if not preflight.check_frontend(options, settings, source, has_weights=tensors is not None):
        unchecked.append("tokenizer")
    first = setup.plan(registry)
    if tensors is None or not preflight.check_weights(setup, registry, first, source):
        unchecked.append("weights")
    elif problem := tower_problem(options, first, source):
        setup = setup.without_images(problem)
    if (family := first.placement.family) and family.toolchain and family.toolchain.interpreted:
        raise EngineError("TRITON_INTERPRET is set, so nothing would be compiled. Unset it.")
    if first.vision:
        setup = fit.with_tower_if_it_fits(setup, registry)
        first = setup.plan(registry)
    others = [setup.plan(registry, rank) for rank in range(1, ranks_in_step(options))]
    findings = Findings(options, [first, *others], unchecked)
    try:
        cache = fit.estimate_cache(findings.plans, options)
        if not first.is_encoder:
            findings.kv_tokens, findings.kv_bytes = cache.tokens, cache.nbytes
        findings.host_kv_tokens = cache.host_tokens
        findings.context = fit_max_length(cache.blocks, first, options)
    except EngineError as error:
        findings.problem = str(error)
        findings.nearest = fit.nearest_that_fit(setup, registry, findings.fullest.weight_bytes)
        findings.quantized = fit.format_that_fits(setup, registry)
    else:
        ready_toolchain(first.placement)
        findings.builds, findings.launches = compile_ranks(setup, findings.plans, registry)
        if setup.demotions and not any(findings.builds.values()):
            failed, arch = setup.demotions[0], first.placement.target.arch
            findings.problem = f"No kernel compiles for {arch}. The first to fail was {failed.label}: {failed.reason}"
    room = options.data_parallel_size * findings.kv_tokens
    if count_ranks(options) > 1 and (not findings.fits or room < FEW_CONTEXTS * findings.context):
        findings.layouts = compare(setup, registry)
    return findings
