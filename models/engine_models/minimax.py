"""MiniMax-M2: grouped-query attention with a QK norm over all heads at once, and experts in every block."""

from typing import Literal

import torch
from torch import Tensor

from engine.layers import (
    Architecture,
    Batch,
    Config,
    Context,
    Count,
    Decoder,
    DecoderConfig,
    Layer,
    MlpNames,
    Model,
    Moe,
    MoeNames,
    Reader,
    RmsNorm,
    Rope,
    Routing,
    Size,
    Stored,
    Sublayer,
    head_rows,
)

_PUBLISHED = MoeNames(router_bias="e_score_correction_bias", expert=MlpNames("w1", "w3", "w2"))
_IN_TRANSFORMERS = MoeNames(router_bias="e_score_correction_bias")


class MiniMaxConfig(DecoderConfig, kw_only=True):
    """`intermediate_size` is an expert's."""

    num_key_value_heads: Size
    num_local_experts: Size
    num_experts_per_tok: Size
    rotary_dim: Size | None = None
    num_mtp_modules: Count = 0
    # Other values would silently give wrong results.
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    attn_type_list: tuple[Literal[1], ...] = ()
    sliding_window: None = None


class LayerQkNorm(Layer):
    """An RMS norm of a token's queries, and one of its keys, each over the heads of all ranks."""

    def __init__(self, context: Context, name: str, config: MiniMaxConfig) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_size
        own, own_kv, spare = context.parallel.share_heads(heads, kv_heads)
        self._parallel = context.parallel
        self._epsilon = config.rms_norm_eps
        self._widths = [len(own) * size, len(own_kv) * size]
        # Of the ranks that replicate a KV head, only the one with its first query head counts it.
        counts_keys = not spare and own.start % (heads // kv_heads) == 0
        self._shares = [(not spare) / (heads * size), counts_keys / (kv_heads * size)]
        queries = Stored(f"{name}.q_norm.weight", (heads * size,), head_rows(own, size))
        keys = Stored(f"{name}.k_norm.weight", (kv_heads * size,), head_rows(own_kv, size))
        super().__init__(context, None, [queries, keys])

    def load(self, reader: Reader, kernel: None) -> None:
        self._weight = reader.read(self.stored, torch.float32)
        self._to_mean = torch.tensor(self._shares, dtype=torch.float32, device=reader.device)

    def __call__(self, qkv: Tensor, batch: Batch) -> None:
        qk = qkv[:, : sum(self._widths)]
        parts = qk.split(self._widths, dim=1)
        lengths = [torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts]
        variances = torch.stack(lengths, dim=1).square_().mul_(self._to_mean)
        self._parallel.all_reduce(variances)
        rstds = variances.add_(self._epsilon).rsqrt_().split(1, dim=1)
        for part, rstd, weight in zip(parts, rstds, self._weight.split(self._widths), strict=True):
            part.mul_(rstd * weight)


def build_minimax_m2(config: Config, context: Context) -> Model:
    config = config.with_defaults(head_dim=128, rope_theta=5e6)
    minimax = config.read(MiniMaxConfig)
    if minimax.rotary_dim:
        config = config.with_defaults(partial_rotary_factor=minimax.rotary_dim / minimax.head_size)
    rope = Rope(config, minimax.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        name = f"{block}.self_attn"
        qk_norm = LayerQkNorm(context, name, minimax)
        return minimax.attention(context, name, norm, rope=rope, adjust_qkv=qk_norm, qkv_bias=False, output_bias=False)

    def experts(index: int, block: str, norm: RmsNorm) -> Sublayer:
        renamed = context.holds(f"{block}.mlp.gate.weight")
        return Moe(
            context,
            f"{block}.mlp" if renamed else f"{block}.block_sparse_moe",
            norm=norm,
            hidden_size=minimax.hidden_size,
            expert_size=minimax.intermediate_size,
            experts=minimax.num_local_experts,
            routing=Routing(top_k=minimax.num_experts_per_tok, scoring="sigmoid", bias=True, renormalize=True),
            names=_IN_TRANSFORMERS if renamed else _PUBLISHED,
        )

    mtp = tuple(f"model.layers.{minimax.num_hidden_layers + index}.*" for index in range(minimax.num_mtp_modules))
    return Decoder(context, minimax, attention, experts, max_length=rope.max_length, skipped=mtp)


ARCHITECTURES = [Architecture("MiniMaxM2ForCausalLM", build_minimax_m2)]
