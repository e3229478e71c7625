"""Drafts with a checkpoint's multi-token-prediction (MTP) layer.

The layer's cache entry at position i is made from the model's hidden state at i and the token at i + 1. Every step
writes the entries of its tokens, which takes only the layer's attention. A draft token takes a pass through all of it.
"""

import torch
from torch import Tensor

from engine.model.layers.mtp import Predictor
from engine.spec.drafter import Drafter, DrafterSetup, DraftMethod, DraftPass, Observation


class MtpMethod(DraftMethod):
    name = "mtp"
    aliases = (
        "deepseek_mtp",
        "qwen3_next_mtp",
        "qwen3_5_mtp",
        "glm4_moe_mtp",
        "glm4_moe_lite_mtp",
        "qwen4_exp_mtp",
        "glm5_next_mtp",
    )
    default_num_speculative_tokens = 1
    needs_predictor = True

    def build(self, setup: DrafterSetup) -> Drafter:
        model = setup.model
        return Mtp(model.predictor, model.embedding.hidden_size * (model.streams if model.returns_streams else 1))


class Mtp(Drafter):
    on_device = True
    lookahead = 1

    def __init__(self, predictor: Predictor, hidden_size: int) -> None:
        self._predictor = predictor
        self._hidden_size = hidden_size

    def allocate(self, num_states: int, device: torch.device) -> None:
        self._states = torch.zeros(num_states, self._hidden_size, dtype=torch.float32, device=device)
        """For each request, the hidden state that its next pass starts from."""

    def observe(self, step: Observation) -> None:
        states = self._predictor.model_state(step.hidden_states)
        self._predictor.remember(states, step.next_token_ids, step.batch)
        self._states.index_put_((step.state_indices,), states.index_select(0, step.last_indices))

    def propose(self, draft: DraftPass, logits: Tensor) -> None:
        previous = self._states.index_select(0, draft.state_indices)
        states = self._predictor.predict(previous, draft.token_ids, draft.batch, logits)
        self._states.index_put_((draft.state_indices,), states)
