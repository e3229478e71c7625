"""The installed plugins: every entry point in the group `engine`, the built-in ones included."""

from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pluggy

from engine.spec import hooks
from engine.spec.architecture import Architecture
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.spec.target import Family, Toolchain
from engine.utils.errors import EngineError

REFERENCE = "reference"
_BUNDLED = (REFERENCE, "models", "quantization", "drafters")


class Plugin:
    """Has a manager to itself, so that every answer and every failure can be put down to one plugin."""

    def __init__(self, name: str, implementation: object, version: str = "") -> None:
        written_for = getattr(implementation, "api_version", None)
        if not isinstance(written_for, int):
            raise EngineError("it states no integer `api_version`")
        if written_for > hooks.API_VERSION:
            raise EngineError(f"it needs hook API {written_for}, and this engine has {hooks.API_VERSION}")
        self.name, self.version = name, version
        self._manager = pluggy.PluginManager("engine")
        self._manager.add_hookspecs(hooks)
        self._manager.register(implementation, name)
        self._manager.check_pending()
        self.family: Family | None = next(iter(self.ask("engine_family")), None)
        self.toolchain: Toolchain | None = next(iter(self.ask("engine_toolchain")), None)
        self.architectures: list[Architecture] = self.ask("engine_models")
        self.formats: list[ReasoningFormat | ToolFormat] = self.ask("engine_formats")
        self.weight_formats: list[Any] = self.ask("engine_weight_formats")
        self.drafters: list[Any] = self.ask("engine_drafters")

    def ask(self, hook: str, **arguments: object) -> list[Any]:
        answers = getattr(self._manager.hook, hook)(**arguments)
        return [one for answer in answers for one in (answer if isinstance(answer, list | tuple) else [answer])]


@dataclass
class Registry:
    plugins: dict[str, Plugin] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the others could not be loaded."""

    @classmethod
    def load(cls) -> "Registry":
        registry = cls()
        for entry in sorted(metadata.entry_points(group="engine"), key=lambda entry: entry.name):
            try:
                if entry.name in registry.plugins:
                    raise EngineError("another installed plugin has the same name")
                registry.plugins[entry.name] = Plugin(
                    entry.name, entry.load(), entry.dist.version if entry.dist else ""
                )
            except Exception as error:  # a broken plugin must not take the others with it
                plain = isinstance(error, EngineError)
                registry.skipped[entry.name] = str(error) if plain else f"{type(error).__name__}: {error}"
        return registry

    def family_for(self, arch: str) -> Plugin | None:
        serving = [(-p.family.priority, p.name) for p in self.plugins.values() if p.family and arch in p.family.archs]
        return self.plugins[min(serving)[1]] if serving else None

    def _bundled_first(self) -> list[Plugin]:
        """So that another plugin's architecture or format replaces the bundled one of that name."""
        return sorted(self.plugins.values(), key=lambda plugin: plugin.name not in _BUNDLED)

    def formats(self) -> list[ReasoningFormat | ToolFormat]:
        return [form for plugin in self._bundled_first() for form in plugin.formats]

    def weight_formats(self) -> list[tuple[str, Any]]:
        """Each with its plugin's name."""
        return [(plugin.name, each) for plugin in self._bundled_first() for each in plugin.weight_formats]

    def drafters(self) -> list[tuple[str, Any]]:
        """Each with its plugin's name."""
        return [(plugin.name, each) for plugin in self._bundled_first() for each in plugin.drafters]

    def architecture(self, names: list[str]) -> Architecture:
        known = {one.name: one for plugin in self._bundled_first() for one in plugin.architectures}
        for name in names:
            if name in known:
                return known[name]
        asked = f"{', '.join(names)} is not supported" if names else "config.json lists no `architectures`"
        raise EngineError(f"{asked}. Use a model of one of these: {', '.join(sorted(known))}.")
