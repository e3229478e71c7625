"""DeepSeek-V3.2: DeepSeek-V3 whose tokens attend only to those that an indexer picks (DSA)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from engine import EngineError
from engine.layers import Architecture, Config, Context, Decoder, Model, RmsNorm, Size, Sublayer
from engine_models.deepseek import DeepseekConfig, latent_options
from engine_models.sparse_attention import SparseLatentAttention


class DsaConfig(DeepseekConfig, kw_only=True):
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    indexer_rope_interleave: bool = False


def sparse_layers(
    context: Context, indexer: dict[str, Any], shared: Sequence[int], options: dict[str, Any]
) -> Callable[[int, str, RmsNorm], Sublayer]:
    """`Decoder`'s maker of attention layers. The blocks in `shared` reuse the lists of the block before."""
    made: dict[int, SparseLatentAttention] = {}

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        if index in shared and index - 1 not in made:
            raise EngineError(f"config.json: layer {index} shares an indexer, but the one before has none. Correct it.")
        source = made[index - 1] if index in shared else indexer
        made[index] = SparseLatentAttention(context, f"{block}.self_attn", norm=norm, indexer=source, **options)
        return made[index]

    return attention


def build_dsa(config: Config, context: Context, shared: Sequence[int] = ()) -> Model:
    dsa = config.read(DsaConfig)
    options = latent_options(config)
    indexer = {
        "heads": dsa.index_n_heads,
        "size": dsa.index_head_dim,
        "budget": dsa.index_topk,
        "rope": options["rope"],
        "interleaved": dsa.indexer_rope_interleave,
    }
    predictor, unused = dsa.mtp_layers(wanted=context.wants_predictor)
    return Decoder(
        context,
        dsa,
        sparse_layers(context, indexer, shared, options),
        partial(dsa.feed_forward, context),
        max_length=options["rope"].max_length,
        skipped=tuple(unused),
        predictor=predictor,
        stage_starts=[index for index in range(dsa.num_hidden_layers) if not index or index not in shared],
    )


ARCHITECTURES = [Architecture("DeepseekV32ForCausalLM", build_dsa)]
