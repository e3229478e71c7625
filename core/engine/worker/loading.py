"""Checks a checkpoint by its headers, downloads it, and fills a plan's layers with its weights."""

import time

import torch

from engine.config.options import Options
from engine.config.parallel import RankInfo, ranks_in_step, ranks_per_replica
from engine.model.checkpoint.readers import DummyReader, FileReader, check_tensors
from engine.model.checkpoint.source import Source
from engine.model.checkpoint.stored import Reader
from engine.model.layers.config import Config
from engine.model.quantization.settings import UNUSED
from engine.planner.build import build_model
from engine.planner.drafter import blaming
from engine.planner.plan import Plan
from engine.platform.registry import Registry
from engine.utils.console import log, progress, size
from engine.utils.errors import EngineError
from engine.worker.channel import WorkerChannel
from engine.worker.messages import Loaded


def fetches(options: Options, rank_info: RankInfo) -> bool:
    """Whether this rank checks and downloads the checkpoint: the first of each host, and of each replica, does."""
    return rank_info.local_rank == 0 or rank_info.rank % ranks_per_replica(options) == 0


def check_checkpoint(
    options: Options, config: Config, registry: Registry, plan: Plan, source: Source, *, always: bool = False
) -> None:
    """Fails unless the files' headers list just the tensors that the model wants. It downloads no weights.

    Without `always`, it does nothing for dummy weights.
    """
    if options.load_format == "dummy" and not always:
        return
    headers = source.headers(options.download_dir)
    layers, speculation = plan.layers, plan.speculation
    if ranks_in_step(options) > 1:  # a tensor that this rank does not know may be another's
        names = frozenset(headers)
        whole = build_model(options, config, registry, plan.dtype, plan.dtype, names, headers_only=source.headers_only)
        layers, speculation = whole.context.layers, whole.speculation
    elsewhere = speculation.layers if speculation else []
    wanted = (part for layer in layers if layer not in elsewhere for part in layer.stored)
    check_tensors(headers, wanted, (*plan.model.skipped, *UNUSED))
    if speculation and speculation.checkpoint:
        headers = speculation.checkpoint.headers(options.download_dir)
        wanted = (part for layer in speculation.layers for part in layer.stored)
        with blaming(speculation.label):
            check_tensors(headers, wanted, (*speculation.drafter.skipped, *UNUSED))


def tower_problem(options: Options, plan: Plan, source: Source) -> str | None:
    """Why the vision tower's tensors cannot be loaded, by the files' headers. None if they can."""
    if options.load_format == "dummy" or not plan.tower_layers:
        return None
    headers = source.headers(options.download_dir)
    try:
        check_tensors(headers, (part for layer in plan.tower_layers for part in layer.stored), ("*",))
    except EngineError as error:
        return f"the vision tower's tensors do not match config.json. {str(error).splitlines()[1].strip()}"
    return None


def load_checkpoint(
    options: Options, plan: Plan, source: Source, rank_info: RankInfo, channel: WorkerChannel
) -> Loaded | None:
    """Downloads what is missing, and loads the plan's layers. Returns None for dummy weights."""
    device = plan.placement.device
    if options.load_format == "dummy":
        load_weights(plan, DummyReader(device, plan.max_length))
        return None
    channel.all_gather_object(None)  # nothing is downloaded until every rank has passed its self-test
    sources = [source]
    if plan.speculation and plan.speculation.checkpoint:
        sources.append(plan.speculation.checkpoint)
    if fetches(options, rank_info):
        for each in sources:
            each.weight_files(options.download_dir)
    channel.all_gather_object(None)  # ranks that start together find each other's reads in the page cache
    began = time.monotonic()
    readers = [FileReader(each.weight_files(options.download_dir), device, plan.max_length) for each in sources]
    load_weights(plan, *readers)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    loaded = Loaded(plan.weight_bytes, time.monotonic() - began)
    log.info("Loaded %s in %.1f s, at %.2f GB/s", size(loaded.nbytes), loaded.seconds, loaded.gigabytes_per_second)
    return loaded


def load_weights(plan: Plan, reader: Reader, drafter_reader: Reader | None = None) -> None:
    """`drafter_reader` is for the layers of a drafter that has a checkpoint of its own."""
    drafter_layers = plan.speculation.layers if plan.speculation else []
    with progress("Loading weights", plan.weight_bytes) as advance:
        for layer in (*plan.layers, *plan.tower_layers):
            source = drafter_reader if drafter_reader and layer in drafter_layers else reader
            declared = set(vars(layer))
            layer.load(source, plan.kernel(layer.spec) if layer.spec else None)
            plan.loaded_attributes[layer] = vars(layer).keys() - declared
            advance(layer.nbytes)
