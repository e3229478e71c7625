"""Sleep, waking and weight updates: what of a rank is on its device."""

import gc
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from engine.config.options import Options
from engine.config.parallel import RankInfo
from engine.model.checkpoint.readers import DummyReader, FileReader, check_tensors
from engine.model.checkpoint.source import Source
from engine.model.checkpoint.stored import Reader
from engine.model.layers.cached import CachedLayer, StatefulLayer
from engine.model.layers.config import Config
from engine.planner.pooling import holding
from engine.platform.registry import Registry
from engine.spec.cache_group import CacheGroup
from engine.utils.console import log, size
from engine.utils.errors import EngineError
from engine.worker import capture, memory
from engine.worker.channel import WorkerChannel
from engine.worker.layer_memory import as_bytes, storages_in
from engine.worker.loading import check_checkpoint
from engine.worker.model_runner import ModelRunner
from engine.worker.reloading import reload_in_place

Commit = Callable[[], None]


class Residency:
    """Moves a rank's weights and caches off the device and back, and reloads the weights.

    Its three public methods check what they can, change nothing, and return the function that makes the change.

    Sleep shrinks storages to nothing and leaves their tensors, so no layer needs to know of it. They come back at
    other addresses, so graphs are captured again.
    """

    def __init__(
        self,
        runner: ModelRunner,
        blocks: Mapping[CacheGroup, int],
        options: Options,
        rank_info: RankInfo,
        source: Source,
        channel: WorkerChannel,
    ) -> None:
        self._runner = runner
        self._plan = plan = runner.plan
        self._device = runner.device
        self._blocks = blocks
        self._options = options
        self._rank_info = rank_info
        self._original = source
        self._source = None if options.load_format == "dummy" else source
        """Of the present weights."""
        self._channel = channel
        self._buckets = runner.buckets
        drafters = plan.speculation.layers if plan.speculation else []
        self._layers = [*plan.layers, *plan.tower_layers]
        self._reloaded = [layer for layer in self._layers if layer not in drafters]
        """All but those of a drafter with a checkpoint of its own."""
        self.asleep: set[str] = set()
        """The parts that are not on the device: "weights", "kv_cache"."""
        self._on_host: list[tuple[UntypedStorage, Tensor]] = []
        self._emptied: list[tuple[UntypedStorage, int]] = []
        self._discarded_bytes = 0
        """After a sleep of level 2, and until weights are loaded."""

    def sleep(self, level: int) -> Commit:
        if len(self.asleep) == 1:
            raise EngineError(
                f"The engine is half awake. Wake up its {min(self.asleep)} too, and then put it to sleep."
            )
        if self.asleep:
            return lambda: None
        if level == 1 and self._device.type == "cuda":
            needed = self._plan.weight_bytes * self._rank_info.local_ranks
            if needed > (room := memory.host_memory()[1]):
                raise EngineError(
                    f"Sleep at level 1 keeps {size(needed)} of weights in this host's memory, which has room for "
                    f"{size(room)}. Use level 2, which reads them from the checkpoint again."
                )
        return lambda: self._sleep(level)

    def wake_up(self, parts: Collection[str]) -> Commit:
        waking = self.asleep.intersection(parts)
        needed = 0
        if "weights" in waking:
            needed += sum(copy.nbytes for _, copy in self._on_host)
        if "kv_cache" in waking:
            needed += sum(nbytes for _, nbytes in self._emptied)
        reader = None
        if waking == self.asleep and self._discarded_bytes:
            needed += self._discarded_bytes
            reader = self._checked_reader(self._source)
        self._require_room(needed)
        return lambda: self._wake_up(waking, reader)

    def reload_weights(self, folder: str | None) -> Commit:
        """`folder` defaults to the checkpoint of the present weights."""
        if folder is not None and not Path(folder).expanduser().is_dir():
            raise EngineError(f"{folder} is not a folder on every host. Name one with safetensors files.")
        source = self._source if folder is None else Source(folder)
        reader = self._checked_reader(source or self._original)
        self._require_room(sum(copy.nbytes for _, copy in self._on_host) + self._discarded_bytes)

        def commit() -> None:
            was_asleep = bool(self.asleep)
            self._restore_weights()
            graphs_hold = self._load(reader)
            self._source = source or self._original
            if not self.asleep and not all(self._channel.all_gather_object(graphs_hold and not was_asleep)):
                self._capture()

        return commit

    def _require_room(self, needed: int) -> None:
        if self._device.type == "cuda" and needed > (free := torch.cuda.mem_get_info(self._device)[0]):
            raise EngineError(
                f"The engine needs {size(needed)} of the GPU's memory back, and {size(free)} are free. "
                "Free what the other programs on it hold, and try again."
            )

    def _checked_reader(self, source: Source | None) -> Reader:
        plan, options = self._plan, self._options
        if not source:
            return DummyReader(self._device, plan.max_length)
        config = Config(holding(self._original.read_config(options.hf_overrides), plan.pooling))
        check_checkpoint(options, config, Registry.load(), plan, source, always=True)
        reader = FileReader(source.weight_files(options.download_dir), self._device, plan.max_length)
        check_tensors(reader.headers, (part for layer in self._reloaded for part in layer.stored), ("*",))
        return reader

    def _sleep(self, level: int) -> None:
        runner, device = self._runner, self._device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        runner.forget_graphs()
        caches: list[Any] = [layer.cache for layer in self._layers if isinstance(layer, CachedLayer)]
        caches += [layer.states for layer in self._layers if isinstance(layer, StatefulLayer)]
        scratch = storages_in([*caches, *runner.release_scratch()], device)
        if level == 2:
            for layer in self._reloaded:
                for name in self._plan.loaded_attributes[layer]:
                    delattr(layer, name)
            self._discarded_bytes = max(sum(layer.nbytes for layer in self._reloaded), 1)
        held = storages_in((vars(layer) for layer in self._layers if not layer.host_bytes), device)
        for address, storage in (held | scratch).items():
            if not storage.resizable():
                continue
            if address in scratch:
                self._emptied.append((storage, storage.nbytes()))
            else:
                self._on_host.append((storage, as_bytes(storage).to("cpu", copy=True)))
            storage.resize_(0)
        gc.collect()
        torch.cuda.empty_cache()
        self.asleep = {"weights", "kv_cache"}
        log.info("Asleep at level %d", level)

    def _restore_weights(self) -> None:
        while self._on_host:
            storage, copy = self._on_host.pop()
            storage.resize_(copy.nbytes)
            storage.copy_(copy.untyped_storage())
        self.asleep.discard("weights")

    def _wake_up(self, parts: set[str], reader: Reader | None) -> None:
        if "weights" in parts:
            self._restore_weights()
        if reader:
            self._load(reader)
        if "kv_cache" in parts:
            while self._emptied:
                storage, nbytes = self._emptied.pop()
                storage.resize_(nbytes)
                as_bytes(storage).zero_()
            self.asleep.remove("kv_cache")
        if parts and not self.asleep:
            self._capture()
            log.info("Awake")

    def _load(self, reader: Reader) -> bool:
        """Returns whether graphs are still valid."""
        plan = self._plan
        graphs_hold = False
        try:
            if self._discarded_bytes:
                for layer in self._reloaded:
                    layer.load(reader, plan.kernel(layer.spec) if layer.spec else None)
            else:
                graphs_hold = reload_in_place(plan, self._reloaded, reader)
        except (EngineError, OSError) as error:
            raise EngineError(f"Only some of the new weights could be loaded, so the engine stops. {error}") from None
        self._discarded_bytes = 0
        if self._runner.adapters:
            self._runner.adapters.forget_slots()
        return graphs_hold

    def _capture(self) -> None:
        self._runner.forget_graphs()
        if self._buckets.decode_rows and self._device.type == "cuda":
            capture.capture_and_check(self._runner, self._buckets, self._blocks, self._channel)
