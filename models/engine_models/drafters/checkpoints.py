"""Tells drafters' checkpoints apart, and reads their config.json in its two layouts: flat, and the speculators'."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from engine import EngineError
from engine.layers import Config, Model, Size
from engine.plugin import Drafter, DrafterSetup, DraftMethod

_PLAIN = "a language model"
_METHODS = {_PLAIN: "draft_model", "EAGLE-3": "eagle3", "DFlash": "dflash"}


class _Marks(NamedTuple):
    """What shows a kind of checkpoint. Any one is enough."""

    kind: str
    word: str
    """In its architecture, or its speculators_model_type."""
    key: str | None = None
    tensor: str | None = None
    """The start of a name."""


# Each kind comes before those that it extends.
_KINDS = (
    _Marks("DSpark", "dspark", "markov_rank", "markov_head."),
    _Marks("DFlash2", "dflash2", "selector_rank", "candidate_selector."),
    _Marks("DFlash", "dflash", "dflash_config", "hidden_norm."),
    _Marks("P-EAGLE", "peagle", tensor="mask_hidden"),
    _Marks("EAGLE-3", "eagle3", "draft_vocab_size", "midlayer."),
    _Marks("EAGLE 1 or 2", "eagle", tensor="fc."),
    _Marks("Medusa", "medusa", "medusa_num_heads"),
    _Marks("an MLP speculator", "mlpspeculator"),
)


class _Layout(msgspec.Struct):
    speculators_model_type: str = ""
    transformer_layer_config: dict[str, Any] = {}
    eagle_config: dict[str, Any] = {}
    dflash_config: dict[str, Any] = {}


class _Proposal(msgspec.Struct):
    speculative_tokens: Size | None = None


class _Proposals(msgspec.Struct):
    proposal_methods: list[_Proposal] = []


class _Suggestion(msgspec.Struct):
    speculators_config: _Proposals = msgspec.field(default_factory=_Proposals)


def flattened(config: Config) -> Config:
    """The config with the keys of its layers, and those under `dflash_config`, at the top level."""
    layout = config.read(_Layout)
    nested = Config(layout.transformer_layer_config | layout.dflash_config)
    return Config(config.values | nested.values)


def _kind(config: Config, tensors: Collection[str]) -> str:
    words = " ".join(map(str, [*config.architectures, config.read(_Layout).speculators_model_type])).lower()
    keys = flattened(config).values
    for kind, word, key, tensor in _KINDS:
        if word in words or key in keys or (tensor and any(name.startswith(tensor) for name in tensors)):
            return kind
    return _PLAIN


def require_vocabulary(vocab_size: int, model: Model) -> None:
    if vocab_size != model.embedding.vocab_size:
        raise EngineError(
            f"its vocabulary has {vocab_size} tokens, and the model's has {model.embedding.vocab_size}. "
            "Use a drafter with the model's vocabulary."
        )


class CheckpointMethod(DraftMethod):
    """A method that serves one kind of checkpoint, and refuses every other by name."""

    takes_model = True

    def recognizes(self, config: Config, tensors: Collection[str]) -> bool:
        # The kinds that no method serves go to draft_model, which says what they are.
        return _METHODS.get(_kind(config, tensors), _METHODS[_PLAIN]) == self.name

    def suggested_num_speculative_tokens(self, config: Config) -> int | None:
        proposals = config.read(_Suggestion).speculators_config.proposal_methods
        return proposals[0].speculative_tokens if proposals else None

    def build(self, setup: DrafterSetup) -> Drafter:
        kind = _kind(setup.config, setup.context.quantization.held)
        if kind not in _METHODS:
            raise EngineError(f"the checkpoint is {kind}, which is not supported. Use EAGLE-3, DFlash or {_PLAIN}.")
        if _METHODS[kind] != self.name:
            raise EngineError(f'the checkpoint is {kind}. Set "method" to "{_METHODS[kind]}", or leave it out.')
        return self.make(setup)

    @abstractmethod
    def make(self, setup: DrafterSetup) -> Drafter:
        """Builds the drafter, from a checkpoint of the right kind."""
