"""Drafters for speculative decoding. A drafter cannot change a reply: a wrong draft token is only rejected."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import msgspec
import torch
from torch import Tensor

from engine.spec.batch import Batch

Proposer: TypeAlias = Callable[[int, int], Sequence[int]]
"""Drafts for one request on the host, as `proposer(count, effort)`.

It returns up to `count` token ids that may follow the request's known tokens, or none. `count` is more than
`num_speculative_tokens`, because the host runs a step ahead. It holds up every request, so it should look at no more
than about `effort` tokens in a call.
"""


@dataclass(frozen=True, slots=True)
class Observation:
    """A step that the model has run and sampled. The tensors are read-only, and may include padding."""

    batch: Batch
    hidden_states: Tensor
    """[tokens, hidden_size]: the residual after the last block, before the final norm."""
    token_ids: Tensor
    """[tokens]"""
    next_token_ids: Tensor
    """[tokens]: the token after each. After a row's last accepted token, that is the one just sampled."""
    last_indices: Tensor
    """[rows]: the index of each row's last accepted token. Rejected drafts may follow it, in a prefill batch too."""
    state_indices: Tensor
    """[rows]: where to keep each request's state. It is the `req_index`, or `max_num_seqs` for padding."""
    aux_hidden_states: Tensor
    """[tokens, len(aux_layers) × hidden_size]: the residual at each of `Drafter.aux_layers`, side by side."""


@dataclass(frozen=True, slots=True)
class DraftPass:
    """The inputs from which a drafter predicts one draft token for each request. They may include padding rows.

    One that `proposes_block` gets only the pass with index 0, whose batch is the step's own verify batch.
    """

    index: int
    """Which of the step's draft tokens this is, counted from 0."""
    batch: Batch
    """A decode batch. For the draft token at position p, its position is p - 1 - `Drafter.lookahead`."""
    token_ids: Tensor
    """[rows]: the token before the one to predict."""
    state_indices: Tensor
    """[rows]: as in `Observation`."""


class Drafter:
    """Guesses the next tokens. One on the host overrides `proposer`; one `on_device` overrides the other methods.

    Those run on every rank, inside graphs: they must not wait for the device, or branch on a tensor's values.
    """

    on_device: ClassVar[bool] = False
    lookahead: ClassVar[int] = 0
    """1 if its cache entry at a position depends on the next token, as in MTP and EAGLE. Prefix keys then cover it."""
    proposes_block: ClassVar[bool] = False
    """Whether one pass predicts all of a step's draft tokens, as in DFlash."""
    aux_layers: Sequence[int] = ()
    """Where it reads the model's residual, each as the number of blocks that have run. It needs a `Decoder`."""
    captures_prefill: bool = True
    """Whether a graph can replay `observe` in a step with prompt tokens."""
    skipped: tuple[str, ...] = ("*",)
    """Shell patterns for tensors that its checkpoint may hold and it does not use. Any other is refused."""

    def proposer(self, token_ids: list[int]) -> Proposer:
        """Called for each request. The engine appends to `token_ids` as the reply grows; the drafter only reads it."""
        raise NotImplementedError

    def allocate(self, num_states: int, device: torch.device) -> None:
        """Allocates what it keeps for each request, after the weights have loaded. See `state_indices`."""

    def observe(self, step: Observation) -> None:
        """Called after every step."""

    def propose(self, draft: DraftPass, logits: Tensor) -> None:
        """Fills `logits`, [rows, vocab_size] in fp32. The engine samples the draft tokens from them.

        If it `proposes_block`, they are [tokens, vocab_size]: for each token of the batch, those of the next one.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class DrafterSetup:
    """What `DraftMethod.build` is given. `Model`, `Context` and `Config` are in `engine.layers`."""

    options: Any
    """The method's own keys of `--speculative-config`, as its `options_type`."""
    num_speculative_tokens: int
    model: Any
    """The `Model` to draft for."""
    context: Any
    """The `Context` for layers of the drafter's own. They are planned, tested and given caches like the model's."""
    config: Any
    """If the method `takes_model`, that checkpoint's `Config`. The drafter's layers are then loaded from it."""
    build_model: Any = None
    """`build_model(config, context)` builds the `Model` of any installed architecture."""


class _NoOptions(msgspec.Struct):
    pass


class DraftMethod(ABC):
    """A value of "method" in `--speculative-config`. A plugin adds one through `engine_drafters`."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    options_type: ClassVar[type[msgspec.Struct]] = _NoOptions
    """Its own keys, with their types and defaults. Others are refused. `__post_init__` may raise ValueError."""
    default_num_speculative_tokens: ClassVar[int | None] = None
    """None means that the user must give the number."""
    takes_model: ClassVar[bool] = False
    """Whether it has a checkpoint of its own, which the key "model" names."""
    needs_predictor: ClassVar[bool] = False
    """Whether the model must build `Model.predictor`, its multi-token-prediction layer."""

    def recognizes(self, config: Any, tensors: Collection[str]) -> bool:
        """Whether a checkpoint is of this method, where the user names none. `tensors` is empty if not known."""
        return False

    def suggested_num_speculative_tokens(self, config: Any) -> int | None:
        """The number that its checkpoint's `Config` names, if any. It goes before the method's default."""
        return None

    @abstractmethod
    def build(self, setup: DrafterSetup) -> Drafter:
        """Runs while the plan is made, perhaps several times. It must be cheap, and must not touch the device."""
