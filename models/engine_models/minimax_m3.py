"""MiniMax-M3: grouped-query attention in which each KV head picks its own blocks of tokens. Text only."""

from typing import Annotated, Literal

import msgspec

from engine import EngineError
from engine.layers import (
    Activation,
    Architecture,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    MlpNames,
    Model,
    Moe,
    MoeNames,
    RmsNorm,
    Rope,
    Routing,
    SharedExpert,
    Size,
    Stored,
    Sublayer,
    head_rows,
)
from engine_models.sparse_attention import HeadIndexer, SparseAttention
from engine_ops.sparse import Selection

_Flags = tuple[Literal[0, 1], ...]
_EXPERTS = MoeNames(router_bias="e_score_correction_bias", expert=MlpNames("w1", "w3", "w2"))
_VISION = ("*vision_tower.*", "*multi_modal_projector.*", "*patch_merge_mlp.*")


class _Published(msgspec.Struct, kw_only=True):
    """sparse_attention_config. Its keys overrule those that transformers saves in its place."""

    sparse_attention_freq: _Flags = ()
    sparse_num_index_heads: Size | None = None
    sparse_index_dim: Size | None = None
    sparse_block_size: Size | None = None
    sparse_topk_blocks: Size | None = None
    sparse_local_block: Count | None = None
    sparse_disable_index_value: _Flags | None = None
    # Other values would silently give wrong results.
    use_sparse_attention: Literal[True] = True
    sparse_score_type: Literal["max"] = "max"
    sparse_init_block: Literal[0] = 0


class MiniMaxM3Config(DecoderConfig, kw_only=True):
    """`intermediate_size` is an expert's."""

    num_key_value_heads: Size
    num_local_experts: Size
    num_experts_per_tok: Size
    hidden_act: Literal["swigluoai", "silu"] = "swigluoai"  # type: ignore[assignment]
    """transformers saves the second, and means the first."""
    swiglu_alpha: float = 1.702
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] = 7.0
    dense_intermediate_size: Size = 12288
    shared_intermediate_size: Size = 3072
    routed_scaling_factor: float = 2.0
    rotary_dim: Size | None = None
    num_mtp_modules: Count = 0
    moe_layer_freq: _Flags = ()
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    layer_types: tuple[Literal["full_attention", "indexed_attention", "minimax_m3_sparse"], ...] = ()
    sparse_attention_config: _Published = msgspec.field(default_factory=_Published)
    index_n_heads: Size = 4
    index_head_dim: Size = 128
    index_block_size: Size = 128
    index_topk_blocks: Size = 16
    index_local_blocks: Count = 1
    # Other values would silently give wrong results.
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    use_gemma_norm: Literal[True] = True
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_head"] = "per_head"
    attention_output_gate: Literal[False] = False

    @property
    def sparse_attention_freq(self) -> _Flags:
        return self.sparse_attention_config.sparse_attention_freq

    def is_indexed(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] != "full_attention"
        return bool(self.sparse_attention_freq and self.sparse_attention_freq[index])

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "sparse"
        return not self.moe_layer_freq or bool(self.moe_layer_freq[index])

    def indexer(self, context: Context, index: int, name: str, norm: RmsNorm, rope: Rope) -> HeadIndexer:
        """Layer `index`'s, with a head for each of this rank's KV heads."""
        published = self.sparse_attention_config
        heads = published.sparse_num_index_heads or self.index_n_heads
        if heads != self.num_key_value_heads:
            raise EngineError(f"config.json: {heads} index heads are not one for each KV head. Correct either.")
        if (disabled := published.sparse_disable_index_value) and 0 in disabled[index : index + 1]:
            raise EngineError("config.json: an indexer with values (sparse_disable_index_value) is not supported.")
        own = context.parallel.share_heads(self.num_attention_heads, heads).kv
        size = published.sparse_index_dim or self.index_head_dim
        local = published.sparse_local_block
        selection = Selection(
            heads=len(own),
            size=size,
            top_k=published.sparse_topk_blocks or self.index_topk_blocks,
            page_size=context.page_size,
            block=published.sparse_block_size or self.index_block_size,
            local_blocks=self.index_local_blocks if local is None else local,
        )
        queries = Stored(f"{name}.index_q_proj.weight", (heads * size, self.hidden_size), head_rows(own, size))
        keys = Stored(f"{name}.index_k_proj.weight", (size, self.hidden_size))
        head_norms = (f"{name}.index_q_norm", f"{name}.index_k_norm")
        return HeadIndexer(context, [queries, keys], head_norms, norm=norm, rope=rope, selection=selection)


def build_minimax_m3(config: Config, context: Context) -> Model:
    config = config.with_defaults(head_dim=128, rope_theta=5e6)
    m3 = config.read(MiniMaxM3Config)
    for key in ("layer_types", "sparse_attention_freq", "mlp_layer_types", "moe_layer_freq"):
        m3.check_per_layer(key)
    if m3.rotary_dim:
        config = config.with_defaults(partial_rotary_factor=m3.rotary_dim / m3.head_size)
    rope = Rope(config, m3.head_size)
    activation = Activation(alpha=m3.swiglu_alpha, limit=m3.swiglu_limit, up_offset=1)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        name = f"{block}.self_attn"
        if not m3.is_indexed(index):
            return m3.attention(context, name, norm, rope=rope, head_norm=True, qkv_bias=False, output_bias=False)
        return SparseAttention(
            context,
            name,
            indexer=m3.indexer(context, index, name, norm, rope),
            norm=norm,
            hidden_size=m3.hidden_size,
            heads=m3.num_attention_heads,
            kv_heads=m3.num_key_value_heads,
            head_size=m3.head_size,
            rope=rope,
            head_norm=True,
        )

    def mlp_names(name: str) -> MlpNames:
        """Some versions of transformers save gate and up as one weight."""
        return MlpNames(gate_up_proj="gate_up_proj") if context.holds(f"{name}.gate_up_proj.weight") else MlpNames()

    def feed_forward(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if not m3.has_experts(index):
            name = f"{block}.block_sparse_moe"  # as transformers 5.17 saves it
            if not context.holds(f"{name}.down_proj.weight"):
                name = f"{block}.mlp"
            sizes = {"inner_size": m3.dense_intermediate_size, "bias": False}
            return m3.mlp(context, name, norm, names=mlp_names(name), activation=activation, **sizes)
        name = f"{block}.block_sparse_moe"
        shared = f"{name}.shared_experts"
        return Moe(
            context,
            name,
            norm=norm,
            hidden_size=m3.hidden_size,
            expert_size=m3.intermediate_size,
            experts=m3.num_local_experts,
            routing=Routing(
                top_k=m3.num_experts_per_tok,
                scoring="sigmoid",
                bias=True,
                renormalize=True,
                scale=m3.routed_scaling_factor,
            ),
            shared=SharedExpert(shared, m3.shared_intermediate_size, names=mlp_names(shared)),
            names=_EXPERTS,
            activation=activation,
        )

    mtp = [f"*model.layers.{m3.num_hidden_layers + index}.*" for index in range(m3.num_mtp_modules)]
    return Decoder(
        context,
        m3,
        attention,
        feed_forward,
        max_length=rope.max_length,
        prefix="language_model.",
        norm_offset=1,
        skipped=(*_VISION, "*mtp.*", *mtp),
    )


ARCHITECTURES = [
    Architecture("MiniMaxM3SparseForConditionalGeneration", build_minimax_m3),
    Architecture("MiniMaxM3SparseForCausalLM", build_minimax_m3),
]
