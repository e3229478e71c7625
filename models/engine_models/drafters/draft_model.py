"""Drafts with a smaller language model that has the same vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from engine import EngineError
from engine.layers import Model, StatefulLayer
from engine.plugin import Drafter, DrafterSetup, DraftPass, Observation
from engine_models.drafters.checkpoints import CheckpointMethod, require_vocabulary


class DraftModelMethod(CheckpointMethod):
    name = "draft_model"
    default_num_speculative_tokens = 3

    def make(self, setup: DrafterSetup) -> Drafter:
        layers = setup.context.layers
        first = len(layers)
        model = setup.build_model(setup.config, setup.context)
        require_vocabulary(model.embedding.vocab_size, setup.model)
        if any(isinstance(layer, StatefulLayer) for layer in layers[first:]):
            raise EngineError(
                f"{setup.config.architectures[0]} has a recurrent state, from which rejected drafts cannot be taken "
                "back. Use a draft model that has only attention."
            )
        return DraftModel(model)


class DraftModel(Drafter):
    """Reads every step's tokens, so that its cache keeps up with the model's. A draft token takes one decode pass."""

    on_device = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self.captures_prefill = model.captures_prefill
        self.skipped = model.skipped

    def allocate(self, num_states: int, device: torch.device) -> None:
        self._no_rows = torch.zeros(0, dtype=torch.int32, device=device)

    def observe(self, step: Observation) -> None:
        self._model.run_for_tokens(self._model.embedding(step.token_ids), step.batch, self._no_rows)

    def propose(self, draft: DraftPass, logits: Tensor) -> None:
        batch = replace(draft.batch, token_ids=draft.token_ids)
        self._model.logits(self._model.run(self._model.embedding(draft.token_ids), batch), logits)
