"""The installed plugins: every entry point in the group `engine`, the built-in ones included."""

from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import msgspec
import pluggy

from engine.spec import hooks
from engine.spec.architecture import Architecture
from engine.spec.drafter import DraftMethod
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.spec.kernel import Spec
from engine.spec.op import Op
from engine.spec.quantization import QuantizationMethod
from engine.spec.target import Family, Toolchain
from engine.spec.wire import decode_dtype
from engine.utils.errors import EngineError

REFERENCE = "reference"
_BUNDLED = (REFERENCE, "models", "quantization", "drafters")


class Plugin:
    """One installed plugin. It has a pluggy manager to itself, so that every answer and failure has a known source."""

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
        self.family: Family | None = next(iter(self._declared("engine_family", Family)), None)
        self.toolchain: Toolchain | None = next(iter(self._declared("engine_toolchain", Toolchain)), None)
        self.architectures: list[Architecture] = self._declared("engine_models", Architecture)
        self.formats: list[ReasoningFormat | ToolFormat] = self._declared("engine_formats", ReasoningFormat, ToolFormat)
        self.ops: list[Op[Any]] = self._declared("engine_ops", Op)
        for op in self.ops:
            if not hasattr(op, "name") or not issubclass(getattr(op, "spec_type", object), Spec):
                raise EngineError(f"its {type(op).__name__} needs a `name`, and a subclass of Spec as `spec_type`")
        self.weight_formats: list[QuantizationMethod] = self._declared("engine_weight_formats", QuantizationMethod)
        for method in self.weight_formats:
            method.register(name)
        self.drafters: list[DraftMethod] = self._declared("engine_drafters", DraftMethod)

    def _declared(self, hook: str, *kinds: type) -> list[Any]:
        answers = self.ask(hook)
        for answer in answers:
            if not isinstance(answer, kinds):
                wanted = " or ".join(kind.__name__ for kind in kinds)
                raise EngineError(f"its {hook} returned {answer!r}, not an instance of {wanted}")
        return answers

    def ask(self, hook: str, **arguments: object) -> list[Any]:
        """Its answers to a hook, as a flat list."""
        answers = getattr(self._manager.hook, hook)(**arguments)
        return [one for answer in answers for one in (answer if isinstance(answer, list | tuple) else [answer])]


@dataclass
class Registry:
    """The plugins that loaded, by name."""

    plugins: dict[str, Plugin] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the others could not be loaded."""

    @classmethod
    def load(cls) -> "Registry":
        registry = cls()
        # The bundled ones first, so that a clash is put down to the newcomer.
        entries = sorted(metadata.entry_points(group="engine"), key=lambda each: (each.name not in _BUNDLED, each.name))
        for entry in entries:
            try:
                registry._add(Plugin(entry.name, entry.load(), entry.dist.version if entry.dist else ""))
            except Exception as error:  # a broken plugin must not take the others with it
                plain = isinstance(error, EngineError)
                registry.skipped[entry.name] = str(error) if plain else f"{type(error).__name__}: {error}"
        registry.plugins = dict(sorted(registry.plugins.items()))
        return registry

    def _add(self, plugin: Plugin) -> None:
        if plugin.name in self.plugins:
            raise EngineError("another installed plugin has the same name")
        taken = {op.spec_type.__name__: other.name for other in self.plugins.values() for op in other.ops}
        for name in (op.spec_type.__name__ for op in plugin.ops):
            if name in taken:
                raise EngineError(f"plugin {taken[name]} already has an operation whose spec is named {name}")
        self.plugins[plugin.name] = plugin

    @property
    def ops(self) -> list[Op[Any]]:
        return [op for plugin in self._bundled_first() for op in plugin.ops]

    def op_for(self, spec: Spec) -> Op[Any]:
        """The operation that a spec describes."""
        for op in self.ops:
            if isinstance(spec, op.spec_type):
                return op
        kind = type(spec)
        raise EngineError(
            f"No installed plugin has an operation for {kind.__module__}.{kind.__name__}. "
            "The plugin that uses this spec must return an Op for it from engine_ops."
        )

    def decode_spec(self, fields: dict[str, Any]) -> Spec | None:
        """The spec that `encode_spec` made these of. None if no installed plugin has its operation."""
        for op in self.ops:
            if op.spec_type.__name__ == fields.get("type"):
                return msgspec.convert(fields, op.spec_type, dec_hook=decode_dtype)
        return None

    def owner_of(self, declared: object) -> str:
        """The name of the plugin that declared this architecture or operation."""
        return next(name for name, each in self.plugins.items() if declared in (*each.architectures, *each.ops))

    def family_for(self, arch: str) -> Plugin | None:
        serving = [(-p.family.priority, p.name) for p in self.plugins.values() if p.family and arch in p.family.archs]
        return self.plugins[min(serving)[1]] if serving else None

    def _bundled_first(self) -> list[Plugin]:
        """The plugins, in an order in which what another declares replaces a bundled one of the same name."""
        return sorted(self.plugins.values(), key=lambda plugin: plugin.name not in _BUNDLED)

    def formats(self) -> list[ReasoningFormat | ToolFormat]:
        return [form for plugin in self._bundled_first() for form in plugin.formats]

    def weight_formats(self) -> list[tuple[str, QuantizationMethod]]:
        """The checkpoint formats, each with its plugin's name."""
        return [(plugin.name, each) for plugin in self._bundled_first() for each in plugin.weight_formats]

    def drafters(self) -> list[tuple[str, DraftMethod]]:
        """The methods of drafting, each with its plugin's name."""
        return [(plugin.name, each) for plugin in self._bundled_first() for each in plugin.drafters]

    def architecture(self, names: list[str]) -> Architecture:
        known = {one.name: one for plugin in self._bundled_first() for one in plugin.architectures}
        for name in names:
            if name in known and known[name].refusal:
                raise EngineError(f"{name} is not supported: {known[name].refusal}")
            if name in known:
                return known[name]
        asked = f"{', '.join(names)} is not supported" if names else "config.json lists no `architectures`"
        served = sorted(name for name, one in known.items() if not one.refusal)
        raise EngineError(f"{asked}. Use a model of one of these: {', '.join(served)}.")
