"""A family, an attention kernel and a model, as written for release 0.1. Never change this to make a test pass."""

import msgspec
import torch

import engine_kernels as shared
from engine import layers
from engine.plugin import Family, KVLayout, PagedAttentionKernel, PagedAttentionSpec, Target, hookimpl

api_version = 1

family = shared.TritonPlugin(
    Family(
        archs=("gfx906",),
        cards=(Target(name="MI50", arch="gfx906", compute_units=4, memory_bytes=32 << 30, lds_bytes=64 << 10),),
        dtypes=(torch.float16,),
    ),
    shared.Tiles(
        matvec=shared.MatvecTile(rows=64, columns=256, warps=4),
        packed_matvec=shared.MatvecTile(rows=16, columns=1024, warps=4),
        matmul=(shared.MatmulTile(tokens=16, rows=64, depth=64, warps=4, programs_per_unit=2),),
        library_from=None,
        decode=shared.DecodeTile(keys=16, warps=4, programs_per_unit=1, flipped=True),
        prefill=shared.PrefillTile(queries=32, keys=16, warps=4),
        latent_decode=(shared.LatentTile(queries=16, keys=16, depth=64, warps=4, programs_per_unit=2),),
        latent_prefill=shared.PrefillTile(queries=16, keys=16, warps=4),
        delta=shared.DeltaTile(tokens=16, columns=16, warps=4, step_warps=4),
        few_tokens=shared.FewTokensTile(tokens=2, rows=64, columns=256, warps=4),
        dot_options={"matrix_instr_nonkdim": 16},
        cut_bf16=True,
        pair_dot=True,
        units_per_die=(2,),
    ),
)


class Rows(KVLayout):
    name = "rows"

    def allocate(self, pages, device):
        spec = self.spec
        return torch.empty(pages * spec.page_size, spec.vectors, spec.size, dtype=spec.dtype, device=device)

    def write(self, cache, slots, entries):
        cache[slots] = entries

    def read(self, cache, slots):
        return cache[slots]


class Attention(PagedAttentionKernel):
    """Attends to the whole context, since its release had no sliding windows."""

    name, priority, capturable = "attention", 300, False

    def __call__(self, qkv, weights, cache, batch):
        spec, size = self.spec, self.spec.cache.page_size
        q, k, v = qkv.view(len(qkv), -1, spec.head_size).float().split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        cos, sin = weights.rope[batch.positions][:, None].chunk(2, -1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        real = batch.slots >= 0
        self.layout.write(cache, batch.slots[real].long(), torch.cat([k, v], 1)[real].to(spec.dtype))
        out = torch.zeros_like(q)
        for row, span in enumerate(batch.spans):
            assert span.seat == batch.seats[row] and (row < batch.decodes) == (span.tokens == 1)
            own = slice(batch.starts[row], batch.starts[row + 1])
            places = torch.arange(span.position + span.tokens, device=qkv.device)
            slots = batch.page_table[span.seat, places // size].long() * size + places % size
            keys, values = (
                self.layout.read(cache, slots).float().repeat_interleave(spec.heads // spec.kv_heads, 1).chunk(2, 1)
            )
            scores = torch.einsum("qhd,khd->hqk", q[own], keys) * spec.scale
            scores.masked_fill_(places > batch.positions[own, None], -torch.inf)
            out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return out.flatten(1).to(spec.dtype)


@hookimpl
def engine_kv_layout(target, spec):
    return Rows(spec)


@hookimpl
def engine_attention(target, spec, layout):
    if isinstance(spec, PagedAttentionSpec) and isinstance(layout, Rows):
        return Attention(spec, layout)
    return None


class Shape(msgspec.Struct):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool


class Llama(layers.Model):
    def __init__(self, config, context):
        shape = config.read(Shape)
        rope, size = layers.Rope(config, shape.head_dim), {"hidden_size": shape.hidden_size}

        def norm(name):
            return layers.RmsNorm(name, shape.rms_norm_eps)

        self.max_length = rope.max_length
        self.embedding = layers.Embedding(context, "model.embed_tokens", vocab_size=shape.vocab_size, **size)
        self.blocks = []
        for block in (f"model.layers.{index}" for index in context.parallel.blocks(shape.num_hidden_layers)):
            attention = layers.Attention(
                context,
                f"{block}.self_attn",
                norm=norm(f"{block}.input_layernorm"),
                heads=shape.num_attention_heads,
                kv_heads=shape.num_key_value_heads,
                head_size=shape.head_dim,
                rope=rope,
                **size,
            )
            before = norm(f"{block}.post_attention_layernorm")
            mlp = layers.GatedMlp(context, f"{block}.mlp", norm=before, inner_size=shape.intermediate_size, **size)
            self.blocks.append((attention, mlp))
        final = norm("model.norm")
        self.head = layers.Head(context, "lm_head", self.embedding, norm=final, tied=shape.tie_word_embeddings)

    def __call__(self, stream, batch):
        for attention, mlp in self.blocks:
            attention(stream, batch)
            mlp(stream)


@hookimpl
def engine_models():
    return [layers.Architecture("OldLlama", Llama)]
