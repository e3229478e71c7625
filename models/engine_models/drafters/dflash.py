"""DFlash: a few Qwen3 blocks that predict all of a step's draft tokens in one pass.

The pass runs on the last token and a mask token for each draft. The keys and values of the text before them do not
come from the blocks: each block projects them from hidden_norm(fc(the model's hidden states)).
"""

from typing import NamedTuple

import msgspec
from torch import Tensor

from engine import EngineError
from engine.layers import Attention, Config, Context, Count, GatedMlp, Model, Rope, Size
from engine.plugin import Drafter, DrafterSetup, DraftPass, Observation
from engine_models.drafters.checkpoints import CheckpointMethod, flattened
from engine_models.drafters.layers import (
    SLIDING,
    TRAINING_TENSORS,
    DrafterConfig,
    DraftHead,
    Fusion,
    add_attention,
    refuse_variants,
)
from engine_models.vision.layers import AddNorm


class _BlockSize(msgspec.Struct):
    block_size: Size = 16


class DFlashConfig(DrafterConfig, kw_only=True):
    mask_token_id: Count
    target_layer_ids: tuple[Count, ...] = ()
    """The layers whose outputs it reads."""
    aux_hidden_state_layer_ids: tuple[Count, ...] = ()
    """In the speculators' layout: the layers whose inputs it reads."""
    num_target_layers: Size | None = None
    input_embedding_scale: float = 1
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    use_swa: bool = False
    swa_window_size: Size | None = None

    def __post_init__(self) -> None:
        self.sliding_window = self.swa_window_size or self.sliding_window

    def slides(self, index: int) -> bool:
        return super().slides(index) or (self.use_swa and SLIDING not in self.layer_types)

    def is_two_way(self, index: int) -> bool:
        """Whether a layer's tokens see the later ones of their block."""
        for causal in (self.is_causal, self.causal):
            if causal is not None:
                return not causal
        return self.sliding_window_non_causal or not super().slides(index)

    def check_fits(self, model: Model) -> None:
        super().check_fits(model)
        blocks = getattr(model, "num_blocks", self.num_target_layers)
        if self.num_target_layers not in (None, blocks):
            raise EngineError(
                f"it was trained for a model of {self.num_target_layers} layers, and this one has {blocks}. "
                "Use a drafter that was trained for this model."
            )
        if self.mask_token_id >= self.vocab_size:
            raise EngineError("config.json: mask_token_id is outside the vocabulary. Correct it.")
        if not (self.target_layer_ids or self.aux_hidden_state_layer_ids):
            raise EngineError("config.json lacks dflash_config.target_layer_ids. Add the layers that it reads.")


class DFlashMethod(CheckpointMethod):
    name = "dflash"

    def suggested_num_speculative_tokens(self, config: Config) -> int | None:
        most = _most_drafts(config)
        return min(super().suggested_num_speculative_tokens(config) or most, most)

    def make(self, setup: DrafterSetup) -> Drafter:
        config = flattened(setup.config).with_defaults(rope_theta=1e6)
        refuse_variants(
            config.values,
            sample_from_anchor=False,
            is_neox_style=True,
            attention_sink_bias=False,
            add_swa_attention_sink_bias=False,
            attention_value_scale=1,
            use_aux_hidden_state=True,
        )
        most = _most_drafts(config)
        if setup.num_speculative_tokens > most:
            raise EngineError(f'it was trained to draft {most} tokens. Lower "num_speculative_tokens" to that.')
        return DFlash(config, setup.context, setup.model)


def _most_drafts(config: Config) -> int:
    return flattened(config).read(_BlockSize).block_size - 1


class _Block(NamedTuple):
    norm: AddNorm
    attention: Attention
    mlp: GatedMlp


class DFlash(Drafter):
    on_device = True
    proposes_block = True
    skipped = TRAINING_TENSORS

    def __init__(self, config: Config, context: Context, model: Model) -> None:
        dflash = config.read(DFlashConfig)
        dflash.check_fits(model)
        self.aux_layers = dflash.aux_hidden_state_layer_ids or [index + 1 for index in dflash.target_layer_ids]
        self._mask_token_id = dflash.mask_token_id
        self._width = 1 + context.drafts
        self._embedding = dflash.embedding(context, model)
        self._embedding_scale = dflash.input_embedding_scale / self._embedding.scale
        self._fc = Fusion(context, dflash.hidden_size, len(self.aux_layers) * model.embedding.hidden_size)
        self._hidden_norm = dflash.norm_layer(context, "hidden_norm")
        rope = Rope(config, dflash.head_size)
        self._blocks = []
        for index in range(dflash.num_hidden_layers):
            block = f"layers.{index}"
            norm = dflash.norm(f"{block}.input_layernorm")
            attention = dflash.attention(
                context,
                f"{block}.self_attn",
                norm,
                rope=rope,
                window=dflash.window(index),
                head_norm=True,
                two_way_drafts=dflash.is_two_way(index),
            )
            attention.release_norm()  # the model's hidden states reach the projection without it
            mlp = dflash.mlp(context, f"{block}.mlp", dflash.norm(f"{block}.post_attention_layernorm"))
            self._blocks.append(_Block(dflash.norm_layer(context, norm.name), attention, mlp))
        self._head = DraftHead(context, dflash, model)

    def observe(self, step: Observation) -> None:
        """After a verify step, this overwrites what the pass has cached for its mask tokens."""
        hidden_states = self._hidden_norm(self._fc(step.aux_hidden_states))
        for block in self._blocks:
            block.attention.write_cache(hidden_states, step.batch)

    def propose(self, draft: DraftPass, logits: Tensor) -> None:
        token_ids = draft.token_ids.new_full((len(logits),), self._mask_token_id)
        token_ids[:: self._width] = draft.token_ids
        residual = self._embedding(token_ids)
        if self._embedding_scale != 1:
            residual.mul_(self._embedding_scale)
        for norm, attention, mlp in self._blocks:
            add_attention(attention, norm(residual), residual, draft.batch)
            mlp(residual, draft.batch)
        # A mask token predicts the token at its own position, so its logits belong in the row before.
        self._head.logits(residual.roll(-1, 0), logits)
