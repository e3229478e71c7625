"""GLM-5 to 5.3: DeepSeek-V3.2's architecture, in which a layer may reuse the choice of the one before."""

from typing import Annotated, Literal

import msgspec

from engine import EngineError
from engine.layers import Architecture, Config, Context, Count, Model, Size
from engine_models.deepseek_v32 import build_dsa

_Kinds = tuple[Literal["full", "shared"], ...]


class IndexerSharing(msgspec.Struct, kw_only=True):
    """The three ways in which config.json says which layers have an indexer. The first that is given counts."""

    num_hidden_layers: Size
    indexer_types: _Kinds = ()
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern="^[FS]*$")] | _Kinds = ()
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2

    @property
    def shared(self) -> list[int]:
        """The layers that have none."""
        layers = range(self.num_hidden_layers)
        kinds = self.indexer_types or self.index_topk_pattern
        if not kinds:
            period = max(self.index_topk_freq, 1)
            return [index for index in layers if max(index + 1 - self.index_skip_topk_offset, 0) % period]
        if len(kinds) < len(layers):
            raise EngineError(
                f"config.json: indexer_types or index_topk_pattern needs {len(layers)} entries. Add them."
            )
        return [index for index in layers if kinds[index] in ("shared", "S")]


def build_glm_moe_dsa(config: Config, context: Context) -> Model:
    defaults = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5}
    config = config.with_defaults(**defaults, indexer_rope_interleave=True)
    return build_dsa(config, context, config.read(IndexerSharing).shared)


ARCHITECTURES = [Architecture("GlmMoeDsaForCausalLM", build_glm_moe_dsa)]
