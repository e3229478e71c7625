"""The LoRA adapters that requests may name, and which of them the ranks hold in host memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine.config.lora import AdapterBase, LoRARequest, read_lora_modules
from engine.config.options import Options
from engine.frontend.engine_client import EngineClient
from engine.frontend.reply import Reply
from engine.model.lora.files import find_files
from engine.model.lora.settings import AdapterSettings, check_base_name, read_settings
from engine.utils.errors import EngineError, RequestError
from engine.worker.calls import LoadAdapter, UnloadAdapters

if TYPE_CHECKING:
    from engine.model.lora.reader import AdapterWeights

_DEFAULT_ON_HOST = 16


@dataclass(eq=False)
class Adapter:
    """Where an adapter comes from."""

    name: str
    path: str
    base_model_name: str | None = None
    within: Path | None = None
    """The folder that its files must be in, if a client named them."""
    key: bytes = b""
    """The hash of its weights, once they have been read."""


class Adapters:
    """The registry of LoRA adapters. Only the frontend reads and checks their files; every rank gets the same bytes.

    `read` may run in any thread, and the other methods share that of `Frontend.submit`. Replies must be submitted
    after `assign` and before the next `trim`. Their adapter then stays until they end.
    """

    def __init__(self, options: Options, engine: EngineClient, open_replies: Iterable[Reply]) -> None:
        """Checks what it can of `--lora-modules` while the model loads. `open_replies` is a live view."""
        self._options = options
        self._engine = engine
        self._open_replies = open_replies
        self._base: AdapterBase | None = None
        listed = read_lora_modules(options.lora_modules)
        self.named = {each.name: Adapter(each.name, each.path, each.base_model_name) for each in listed}
        """Those that a request's `model` may name."""
        self._requested: dict[tuple[str, int, str], Adapter] = {}
        self._capacity = options.max_cpu_loras or max(options.max_loras, len(listed), _DEFAULT_ON_HOST)
        self._on_host: dict[bytes, None] = {}
        """Keys in LRU order. One counts once its `LoadAdapter` is sent, since later requests arrive after that."""
        self._withdrawn: set[bytes] = set()
        """Those on the host that nothing names any more."""
        for adapter in self.named.values() if options.load_format != "dummy" else ():
            with _blaming(adapter, EngineError):
                self._open(adapter)

    def start(self, base: AdapterBase | None) -> None:
        """Loads `--lora-modules`, once the ranks are ready."""
        self._base = base
        for adapter in self.named.values():
            try:
                self._load(adapter)
            except RequestError as error:
                raise EngineError(str(error)) from None
            self.trim()

    def _open(self, adapter: Adapter) -> tuple[AdapterSettings, Path]:
        config, weights = find_files(adapter.path, adapter.within)
        settings = read_settings(config, self._options.max_lora_rank)
        check_base_name(adapter.base_model_name or settings.base_model_name_or_path, self._options.model)
        return settings, weights

    def read(self, adapter: Adapter) -> "AdapterWeights":
        from engine.model.lora import reader  # it imports torch

        if not self._base:
            raise RequestError("Adapters need enable_lora=True. Start the engine with it.", "lora_request")
        if self._options.load_format == "dummy":
            return reader.dummy_weights(adapter.path, self._base)
        with _blaming(adapter, RequestError):
            settings, path = self._open(adapter)
            weights = reader.read_weights(path, settings, self._base)
            if adapter.key not in (b"", weights.key):
                raise EngineError(
                    "It had left host memory, and its files have changed since it was loaded. "
                    "Load it again with load_inplace, or raise --max-cpu-loras."
                )
        return weights

    def is_on_host(self, adapter: Adapter) -> bool:
        return adapter.key in self._on_host

    def assign(self, replies: Iterable[Reply], adapter: Adapter, weights: "AdapterWeights | None" = None) -> None:
        """Has the replies use an adapter. Unless it `is_on_host`, it is read now, or has been read as `weights`."""
        key = self._load(adapter, weights)
        for reply in replies:
            reply.request = replace(reply.request, adapter=key)

    def _load(self, adapter: Adapter, weights: "AdapterWeights | None" = None) -> bytes:
        if not self.is_on_host(adapter):
            weights = weights or self.read(adapter)
            adapter.key = weights.key
            if not self.is_on_host(adapter):
                self._engine.call(LoadAdapter(key=weights.key, data=weights.data))
        self._on_host.pop(adapter.key, None)
        self._on_host[adapter.key] = None
        self._withdrawn.discard(adapter.key)
        return adapter.key

    def add(self, adapter: Adapter, weights: "AdapterWeights") -> None:
        """Offers an adapter under its name, in place of any other."""
        self._load(adapter, weights)
        earlier = self.named.get(adapter.name)
        self.named[adapter.name] = adapter
        if earlier:
            self._withdraw(earlier)
        self.trim()

    def remove(self, name: str) -> None:
        """Requests that have it already run to their end."""
        self._withdraw(self.named.pop(name))
        self.trim()

    def for_prompts(self, given: LoRARequest | Sequence[LoRARequest | None] | None, count: int) -> list[Adapter | None]:
        """Each prompt's adapter, by `LLM`'s `lora_request`."""
        requests = given if isinstance(given, Sequence) else [given] * count
        if len(requests) != count or not all(isinstance(each, LoRARequest | None) for each in requests):
            raise RequestError(f"Give one LoRARequest, or one or None for each of the {count} prompts.", "lora_request")
        adapters = {each: self._for_request(each) for each in dict.fromkeys(requests) if each}
        return [adapters[each] if each else None for each in requests]

    def _for_request(self, request: LoRARequest) -> Adapter:
        path = os.fspath(request.lora_path)
        identity = request.lora_name, request.lora_int_id, path
        if request.load_inplace and identity in self._requested:
            self._withdraw(self._requested.pop(identity))
        return self._requested.setdefault(identity, Adapter(request.lora_name, path, request.base_model_name))

    def _withdraw(self, adapter: Adapter) -> None:
        others = (*self.named.values(), *self._requested.values())
        if self.is_on_host(adapter) and all(other.key != adapter.key for other in others):
            self._withdrawn.add(adapter.key)

    def trim(self) -> None:
        """Frees the adapters that were withdrawn, and those beyond `--max-cpu-loras`, unless a request has them."""
        if not self._withdrawn and len(self._on_host) <= self._capacity:
            return
        in_use = {reply.request.adapter for reply in self._open_replies}
        freed = list(self._withdrawn - in_use)
        idle = [key for key in self._on_host if key not in in_use and key not in freed]
        freed += idle[: max(len(self._on_host) - len(freed) - self._capacity, 0)]
        for key in freed:
            del self._on_host[key]
            self._withdrawn.discard(key)
        if freed:
            with suppress(EngineError):  # the ranks are gone
                self._engine.call(UnloadAdapters(keys=freed))


@contextmanager
def _blaming(adapter: Adapter, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise kind(f"The adapter {adapter.name} cannot be used. {error}") from None
