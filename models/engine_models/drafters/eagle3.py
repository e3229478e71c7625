"""EAGLE-3: a small decoder that reads the model's hidden states at three depths, and the next token.

Its cache entry at position i is made from a state at i and the token at i + 1. For the model's tokens, the state is
`fc` of those hidden states. For each further draft token, it is the drafter's own last hidden state.
"""

import torch
from torch import Tensor

from engine.layers import Batch, Config, Context, Count, Model, Rope
from engine.plugin import Drafter, DrafterSetup, DraftPass, Observation
from engine_models.drafters.checkpoints import CheckpointMethod, flattened
from engine_models.drafters.layers import (
    TRAINING_TENSORS,
    DrafterConfig,
    DraftHead,
    Fusion,
    add_attention,
    refuse_variants,
)

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(DrafterConfig, kw_only=True):
    model_type: str = "llama"
    eagle_aux_hidden_state_layer_ids: tuple[Count, ...] = ()
    """The layers whose inputs it reads."""
    aux_output_layer_ids: tuple[Count, ...] = ()
    """That key under `eagle_config`, where it names the layers whose outputs it reads."""
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def aux_layers(self, num_blocks: int) -> tuple[int, ...]:
        if self.eagle_aux_hidden_state_layer_ids:
            return self.eagle_aux_hidden_state_layer_ids
        if self.aux_output_layer_ids:
            return tuple(index + 1 for index in self.aux_output_layer_ids)
        return 2, num_blocks // 2, num_blocks - 3


class Eagle3Method(CheckpointMethod):
    name = "eagle3"
    default_num_speculative_tokens = 3

    def make(self, setup: DrafterSetup) -> Drafter:
        config = flattened(setup.config)
        config = config.with_defaults(norm_before_residual="transformer_layer_config" in config.values)
        section = dict(config.values.get("eagle_config", {}))
        outputs = section.pop(_LAYER_IDS, None)
        config = Config(section | config.values | {"aux_output_layer_ids": outputs})
        refuse_variants(
            config.values,
            use_aux_hidden_state=True,
            use_input_layernorm_in_first_layer=True,
            use_last_layernorm=True,
            kv_lora_rank=None,
        )
        return Eagle3(config, setup.context, setup.model)


class Eagle3(Drafter):
    on_device = True
    lookahead = 1
    skipped = TRAINING_TENSORS

    def __init__(self, config: Config, context: Context, model: Model) -> None:
        self._config = eagle = config.read(Eagle3Config)
        eagle.check_fits(model)
        self.aux_layers = eagle.aux_layers(getattr(model, "num_blocks", 0))
        self._dtype = context.residual_dtype
        self._embedding = eagle.embedding(context, model)

        size = model.embedding.hidden_size
        width = len(self.aux_layers) * size
        self._input_norm = eagle.norm_layer(context, "input_norm", width) if eagle.norm_before_fc else None
        self._fc_norms = [
            eagle.norm_layer(context, f"fc_norm.{index}", size, input_dtype=context.dtype if self._input_norm else None)
            for index in range(len(self.aux_layers) if eagle.fc_norm else 0)
        ]
        self._fc = Fusion(context, eagle.hidden_size, width)

        first = "midlayer" if context.holds("midlayer.hidden_norm.weight") else "layers.0"
        blocks = [first, *(f"layers.{index}" for index in range(1, eagle.num_hidden_layers))]
        head_norm = eagle.model_type == "qwen3"
        if context.quantization.held:  # some Llama layers are labelled with the type of the model that they draft for
            head_norm = context.holds(f"{first}.self_attn.q_norm.weight")
        rope = Rope(config, eagle.head_size)
        self._attentions = []
        self._mlps = []
        for index, block in enumerate(blocks):
            attention = eagle.attention(
                context,
                f"{block}.self_attn",
                eagle.norm(f"{block}.input_layernorm"),
                rope=rope,
                window=eagle.window(index),
                head_norm=head_norm,
                input_size=None if index else 2 * eagle.hidden_size,
            )
            self._attentions.append(attention)
            self._mlps.append(eagle.mlp(context, f"{block}.mlp", eagle.norm(f"{block}.post_attention_layernorm")))
        self._attentions[0].release_norm()  # each half of its input has a norm of its own
        self._token_norm = eagle.norm_layer(context, f"{first}.input_layernorm")
        self._state_norm = eagle.norm_layer(context, f"{first}.hidden_norm")
        self._output_norm = eagle.norm_layer(context, "norm") if eagle.norm_output else None
        self._head = DraftHead(context, eagle, model)

    def allocate(self, num_states: int, device: torch.device) -> None:
        self._states = torch.zeros(num_states, self._config.hidden_size, dtype=self._dtype, device=device)
        """For each request, the state that its next pass starts from."""

    def observe(self, step: Observation) -> None:
        states = self._fuse(step.aux_hidden_states)
        self._states.index_put_((step.state_indices,), states.index_select(0, step.last_indices))
        _, hidden_states = self._run_to_last_attention(states, step.next_token_ids, step.batch)
        self._attentions[-1].write_cache(hidden_states, step.batch)

    def propose(self, draft: DraftPass, logits: Tensor) -> None:
        states = self._states.index_select(0, draft.state_indices)
        residual, hidden_states = self._run_to_last_attention(states, draft.token_ids, draft.batch)
        self._run_block(-1, hidden_states, residual, draft.batch)
        self._head.logits(residual, logits)
        states = self._output_norm(residual).to(self._dtype) if self._output_norm else residual
        self._states.index_put_((draft.state_indices,), states)

    def _fuse(self, hidden_states: Tensor) -> Tensor:
        if self._input_norm:
            hidden_states = self._input_norm(hidden_states)
        if self._fc_norms:
            parts = zip(self._fc_norms, hidden_states.chunk(len(self._fc_norms), dim=1), strict=True)
            # A copy even of one row, whose slice is contiguous already but may not be aligned.
            normed = [norm(part.clone(memory_format=torch.contiguous_format)) for norm, part in parts]
            hidden_states = torch.cat(normed, dim=1)
        return self._fc(hidden_states)

    def _run_to_last_attention(self, states: Tensor, token_ids: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the residual, and the input of the last block's attention. It may overwrite `states`."""
        normed = self._state_norm(states)
        hidden_states = torch.cat([self._token_norm(self._embedding(token_ids)), normed], dim=1)
        residual = normed.to(self._dtype) if self._config.norm_before_residual else states
        for index in range(len(self._attentions) - 1):
            self._run_block(index, hidden_states, residual, batch)
            hidden_states = residual
        return residual, hidden_states

    def _run_block(self, index: int, hidden_states: Tensor, residual: Tensor, batch: Batch) -> None:
        add_attention(self._attentions[index], hidden_states, residual, batch)
        self._mlps[index](residual, batch)
