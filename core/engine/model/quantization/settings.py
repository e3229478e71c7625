"""A checkpoint's `quantization_config`: finds its method among the plugins, and gives each weight its encoding."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from engine.model.checkpoint.stored import Stored
from engine.model.quantization.encodings import UNQUANTIZED, Encoding
from engine.model.quantization.rules import Json, Rules, require_setting
from engine.platform.registry import Registry
from engine.spec.quantization import QuantizationMethod
from engine.spec.weights import weight_kind
from engine.utils.errors import EngineError

UNUSED = (
    *("*input_scale", "*input_global_scale", "*output_scale", "*activation_scale", "*.q_scale", "*.prob_scale"),
    *("*input_zero_point", "*output_zero_point", "*.[qkv]_zero_point"),
)
"""Calibrated activation scales, which are skipped: activations stay in 16 bits or are scaled dynamically."""


def with_named_method(named: str | None, values: Any) -> Any:
    """The `quantization_config` to use under `--quantization`, which must agree with a quantized checkpoint's own."""
    if not named:
        return values
    if not values:
        if named.lower() == "fp8":
            return {"quant_method": "fp8", "while_loading": True}
        found = "is not quantized, and only fp8 quantizes weights while they load"
    else:
        own = str(values.get("quant_method"))
        # vLLM's names may add a kernel or a format, as awq_marlin and modelopt_fp4 do.
        method = re.sub(r"^auto_(?=awq|gptq)|_marlin$|(?<=^modelopt)_.*", "", named.lower()).replace("_", "-")
        if own in {"moe-wna16": ("awq", "gptq"), "inc": ("auto-round",)}.get(method, (method, named)):
            return values
        found = f"is {own}"
    raise EngineError(f"--quantization says {named}, but the checkpoint {found}. Leave it out, or use another.")


class Quantization:
    """Says how each of a checkpoint's weights is stored.

    `held` names the checkpoint's tensors, once they are known. They then decide which weights are quantized,
    because ignore lists are spelled in too many ways. `methods` are the plugins', by default the installed ones.
    """

    def __init__(
        self,
        values: Json | None = None,
        held: Collection[str] = (),
        methods: Sequence[tuple[str, QuantizationMethod]] | None = None,
    ) -> None:
        self.held = held
        self.plugin = ""
        """The plugin whose method reads this checkpoint."""
        self.unbatched: set[type[Encoding]] = set()
        """The encodings that have failed to read several experts at once."""
        self._rules: Rules = []
        if not values:
            return
        if not isinstance(values, dict):
            raise EngineError("config.json: quantization_config is malformed (it is not an object). Correct it.")
        if methods is None:
            methods = Registry.load().weight_formats()
        known = {method.name: (plugin, method) for plugin, method in methods}
        require_setting(values, "quant_method", *known)
        self.plugin, method = known[values["quant_method"]]
        try:
            rules = method.rules(values)
        except EngineError:
            raise
        except Exception as error:
            raise EngineError(
                f"config.json: quantization_config is malformed, or plugin {self.plugin} misreads it ({error!r}). "
                "Correct it."
            ) from None
        self._rules = self._checked(rules)

    def prepend(self, rules: Rules) -> None:
        """Puts rules before the method's, for what only an architecture knows. Call it before making any layer."""
        self._rules = self._checked(rules) + self._rules

    def _checked(self, rules: Any) -> Rules:
        try:
            pairs = [(matches, encoding) for matches, encoding in rules]
            for matches, encoding in pairs:
                if not callable(matches) or not isinstance(encoding, Encoding):
                    raise TypeError(f"{(matches, encoding)!r} is not a function and an Encoding")
                if encoding.form.kind != "dense":
                    weight_kind(encoding.form.kind)
        except (EngineError, TypeError, ValueError) as error:
            raise EngineError(f"Plugin {self.plugin} returned wrong quantization rules: {error}") from None
        return pairs

    def encoding(self, weight: Stored, *, usually_dense: bool = False) -> Encoding:
        module = weight.name.removesuffix(".weight")
        matching = (encoding for matches, encoding in self._rules if matches(module))
        if not self.held:
            return UNQUANTIZED if usually_dense else next(matching, UNQUANTIZED)
        for encoding in matching:
            if encoding.quantizes:
                return UNQUANTIZED if usually_dense else encoding
            if encoding is not UNQUANTIZED:
                is_stored = self.tensors(encoding, weight)["scales"].name in self.held
                return encoding if is_stored else UNQUANTIZED
        return UNQUANTIZED

    def tensors(self, encoding: Encoding, weight: Stored) -> dict[str, Stored]:
        """The tensors that stand for a weight, by role."""
        if encoding is UNQUANTIZED:
            return encoding.tensors(weight, self.held)
        try:
            tensors = encoding.tensors(weight, self.held)
            if "scales" not in tensors and not encoding.quantizes:
                raise ValueError('none has the role "scales"')
        except Exception as error:
            raise EngineError(f"Plugin {self.plugin} cannot name the tensors of {weight.name}: {error!r}") from error
        return tensors
