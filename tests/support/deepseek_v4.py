"""DeepSeek-V4: tiny checkpoints under the publisher's names, their MTP layer in PyTorch, and the published figures."""

import re

import torch
from transformers import AutoModelForCausalLM

from support import published, tiny
from support.frontier import break_ties_by_position

_YARN = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
_QUANTIZED = {"expert_dtype": "fp4", "quantization_config": published.BLOCK_FP8 | {"scale_fmt": "ue8m0"}}
FLASH = _QUANTIZED | {
    **{"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "torch_dtype": "bfloat16"},
    **{
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    },
    **{"num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "sliding_window": 128},
    **{"o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512},
    **{"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "num_hash_layers": 3},
    **{"max_position_embeddings": 2**20, "rope_scaling": _YARN | {"original_max_position_embeddings": 65536}},
}
PRO = FLASH | {
    **{"hidden_size": 7168, "num_hidden_layers": 61, "compress_ratios": [128, *[128, 4] * 30, 0], "index_topk": 1024},
    **{"num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16},
    **{"n_routed_experts": 384, "moe_intermediate_size": 3072},
}
TINY = {key: value for key, value in (FLASH | tiny._BASE).items() if key not in (*_QUANTIZED, "intermediate_size")} | {
    **{"num_hidden_layers": 3, "compress_ratios": [4, 0, 128, 0], "num_hash_layers": 1, "swiglu_limit": 1.0},
    **{"num_attention_heads": 4, "head_dim": 32, "qk_rope_head_dim": 16, "q_lora_rank": 48, "sliding_window": 13},
    **{"o_groups": 2, "o_lora_rank": 24, "index_n_heads": 12, "index_head_dim": 24, "index_topk": 6},
    **{"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hc_mult": 4},
    **{"compress_rope_theta": 900.0, "rope_scaling": _YARN | {"original_max_position_embeddings": 64}},
}
_KINDS = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
# As transformers saves a config, with runs that fit no block, three streams, and hash routing last.
OTHER = {key: value for key, value in TINY.items() if key not in ("compress_ratios", "rope_scaling")} | {
    **{"layer_types": [_KINDS[128], _KINDS[4], _KINDS[4]], "compress_rates": {_KINDS[4]: 3, _KINDS[128]: 21}},
    **{"mlp_layer_types": ["moe", "moe", "hash_moe"], "hc_mult": 3, "scoring_func": "sigmoid", "sliding_window": 40},
    **{"num_attention_heads": 6, "o_groups": 1, "index_topk": 11},
    "rope_parameters": {
        "main": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        "compress": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    },
}
FP4 = TINY | _QUANTIZED | {"hidden_size": 128, "q_lora_rank": 128, "o_lora_rank": 128, "moe_intermediate_size": 128}


def _mixing(name, config, rows, scales):
    width = config["hc_mult"] * config["hidden_size"]
    return {f"{name}_fn": (rows, width), f"{name}_base": (rows,), f"{name}_scale": (scales,)}


def _block_shapes(config, kind, hashed):
    hidden, heads, size, rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    experts, inner, reduced = config["n_routed_experts"], config["moe_intermediate_size"], config["o_lora_rank"]
    groups, streams = config["o_groups"], config["hc_mult"]
    weights = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn.q_norm": (rank,), "attn.kv_norm": (size,)}
    weights |= {"attn.wq_a": (rank, hidden), "attn.wq_b": (heads * size, rank), "attn.wkv": (size, hidden)}
    weights |= {"attn.wo_a": (groups * reduced, heads * size // groups), "attn.wo_b": (hidden, groups * reduced)}
    weights["ffn.gate"] = (experts, hidden)
    for expert in ("ffn.shared_experts", *(f"ffn.experts.{index}" for index in range(experts))):
        weights |= {f"{expert}.w1": (inner, hidden), f"{expert}.w3": (inner, hidden), f"{expert}.w2": (hidden, inner)}
    others = {"attn.attn_sink": (heads,)}
    others |= {"ffn.gate.tid2eid": (config["vocab_size"], 2)} if hashed else {"ffn.gate.bias": (experts,)}
    for name in ("hc_attn", "hc_ffn"):
        others |= _mixing(name, config, (2 + streams) * streams, 3)
    pools = {"attn.compressor": size} if kind != _KINDS[0] else {}
    if indexed := kind == _KINDS[4]:
        pools["attn.indexer.compressor"] = config["index_head_dim"]
        weights["attn.indexer.wq_b"] = (config["index_n_heads"] * config["index_head_dim"], rank)
        weights["attn.indexer.weights_proj"] = (config["index_n_heads"], hidden)
    for name, own in pools.items():
        wide = own * (1 + indexed)
        weights |= {f"{name}.wkv": (wide, hidden), f"{name}.wgate": (wide, hidden), f"{name}.norm": (own,)}
        others[f"{name}.ape"] = (config.get("compress_rates", {}).get(kind, 4 if indexed else 128), wide)
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def _shapes(config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = {"embed.weight": (vocabulary, hidden), "head.weight": (vocabulary, hidden), "norm.weight": (hidden,)}
    shapes |= _mixing("hc_head", config, config["hc_mult"], 1)
    for index in range(config["num_hidden_layers"]):
        kind = config["layer_types"][index] if "layer_types" in config else _KINDS[config["compress_ratios"][index]]
        hashed = index < config["num_hash_layers"]
        if "mlp_layer_types" in config:
            hashed = config["mlp_layer_types"][index] == "hash_moe"
        shapes |= {f"layers.{index}.{name}": shape for name, shape in _block_shapes(config, kind, hashed).items()}
    return shapes


def _draw(name, shape, experts):
    """A random tensor, of a size at which its being misread shows."""
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], experts, generator=tiny._generator(name)).topk(shape[1]).indices
    values = torch.randn(shape, generator=tiny._generator(name))
    if name.endswith(("embed.weight", "ape", "attn_sink", "_base")):
        return values
    if len(shape) == 1:
        return values / 4 + (not name.endswith("bias"))
    return values * shape[1] ** -0.5 * (2 if re.search(r"(head|gate)\.weight", name) else 1)


def _quantize(name, weight):
    """The tensors that stand for a weight in the published format, and the values that they mean."""
    scale_name = name.removesuffix("weight") + "scale"
    if ".experts." in name:
        stored, plain = tiny._stacked_mxfp4(f"{name}.experts.down_proj", weight.T[None])
        codes, exponents = (each[0] for each in stored.values())
        return {name: codes.flatten(1).view(torch.int8), scale_name: exponents.view(torch.float8_e8m0fnu)}, plain[0].T
    if not re.search(r"(wq_[ab]|attn\.wkv|wo_[ab]|\.w\d|[eh]_proj)\.weight$", name):
        return {name: weight}, weight
    grid = [-(-size // 128) for size in weight.shape]
    scales = (
        (weight.abs().max() / 448).log2().ceil().add(torch.randint(3, grid, generator=tiny._generator(name))).exp2()
    )
    expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / expanded).to(torch.float8_e4m3fn)
    return {name: codes, scale_name: scales.to(torch.float8_e8m0fnu)}, codes.float() * expanded


class TinyV4:
    """A checkpoint in `folder`, with an MTP layer. `load` gives transformers on the same weights.

    The MTP layer's block, read-out and final norm are those of a second model, of one layer.
    """

    def __init__(self, config, folder):
        self.folder, self._plain, self._second = folder / "published", folder / "plain", folder / "second"
        stored = {}

        def make(name, shape):
            weight = _draw(name, shape, config["n_routed_experts"])
            own, plain = _quantize(name, weight) if "expert_dtype" in config else ({name: weight}, weight)
            stored.update(own)
            return plain.contiguous()

        plain = {name: make(name, shape) for name, shape in _shapes(config).items()}
        dense = {key: value for key, value in config.items() if key not in _QUANTIZED}
        one = dense | {"num_hidden_layers": 1, "layer_types": [_KINDS[0]], "mlp_layer_types": ["moe"]}
        second = {name: plain[name] for name in ("embed.weight", "head.weight")}
        for name, shape in _shapes(one).items():
            if name not in second:
                second[name] = make("mtp.0." + name.removeprefix("layers.0."), shape)
        size = config["hidden_size"]
        shapes = {"e_proj": (size, size), "h_proj": (size, size), "enorm": (size,), "hnorm": (size,)}
        self._joining = {name: make(f"mtp.0.{name}.weight", shape) for name, shape in shapes.items()}
        tiny._write(self._plain, dense, plain)
        tiny._write(self._second, one, second)
        tiny._write(self.folder, config, stored)

    def load(self, dtype=torch.float32, device="cpu"):
        return _load(self._plain, dtype).to(device)

    def drafter(self):
        """A function from a text and some drafts after it to the logits from which the last was to be picked."""
        model, second = self.load(), _load(self._second, torch.float32)

        def run(own, token_ids, first_streams=None):
            """The logits, and the streams before the read-out."""
            seen = []
            hooks = [own.model.hc_head.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))]
            if first_streams is not None:
                hooks.append(own.model.layers[0].register_forward_pre_hook(lambda *_: first_streams[None]))
            logits = own(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]
            for hook in hooks:
                hook.remove()
            return logits, seen[0]

        def project(x, part):
            normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self._joining[f"{part}norm"]
            return normed @ self._joining[f"{part}_proj"].T

        @torch.inference_mode()
        def last_logits(text, drafts):
            _, states = run(model, text[:-1])
            for count in range(len(drafts)):
                token_ids = text[1:] + drafts[:count]
                embedded = model.get_input_embeddings()(torch.tensor(token_ids))
                logits, own = run(second, token_ids, project(states, "h") + project(embedded, "e")[:, None])
                states = torch.cat([states, own[-1:]])
            return logits[-1]

        return last_logits


def _load(folder, dtype):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **eager)
    assert not any(report.values()), report
    for module in model.modules():  # in fp16, transformers keeps some in fp32, and then cannot run them
        if isinstance(module, torch.nn.Linear):
            module.to(dtype)
        elif type(module).__name__.endswith("RMSNorm"):  # and in 5.17, their fp32 weights widen the norms' results
            module.register_forward_hook(lambda _, given, result: result.to(given[0].dtype))
    return break_ties_by_position(model)
