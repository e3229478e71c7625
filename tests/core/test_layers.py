"""The decoder frame, as a model in a plugin uses it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM
from engine.layers import Config, Rope
from engine.model.reference.moe import Moe as ReferenceMoe
from engine.plugin import ReduceSpec
from support import inprocess, oracle
from support.checkpoints import edit_json, random_prompts, write_checkpoint
from support.plugins import install
from support.tiny import Tiny

SANDWICH = """
    from engine.layers import *
    from engine.plugin import hookimpl

    api_version = 1
    NAMES = DecoderNames("embed", "blocks", "ln1", "ln2", "ln_f", "out", "post1", "post2")
    ATTENTION = AttentionNames("wq", "wk", "wv", "wo", "qn", "kn")
    MOE = MoeNames(router="router", experts="bank", expert=MlpNames(gate_up_proj="w13", down_proj="w2"))

    def build(config, context):
        sizes = config.read(DecoderConfig)
        rope = Rope(config, sizes.head_size)

        def attention(index, block, norm):
            return sizes.attention(context, f"{block}.attn", norm, rope=rope, head_norm=True, names=ATTENTION)

        def feed_forward(index, block, norm):
            if index == 0:
                return sizes.mlp(context, f"{block}.ffn", norm, names=MOE.expert)
            shape = {"hidden_size": 64, "expert_size": 48, "experts": 5, "routing": Routing(top_k=2)}
            return Moe(context, f"{block}.ffn", norm=norm, **shape, names=MOE)

        return Decoder(context, sizes, attention, feed_forward, max_length=rope.max_length, names=NAMES)

    @hookimpl
    def engine_models():
        return [Architecture("Sandwich", build)]
"""
RENAMES = {
    **{"model.embed_tokens": "embed", "model.layers": "blocks", "model.norm": "ln_f", "lm_head": "out"},
    **{"input_layernorm": "ln1", "post_attention_layernorm": "ln2", "self_attn": "attn", "mlp.gate.": "ffn.router."},
    **{"q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo", "q_norm": "qn", "k_norm": "kn"},
    **{"mlp.": "ffn.", "experts": "bank", "gate_proj": "w13", "down_proj": "w2"},
}


def write_sandwich(folder):
    """Qwen3 MoE under other names, with gate and up fused and a norm after each sublayer. Returns its oracle."""
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
    model = oracle.load(write_checkpoint(folder, "Qwen3Moe", **sizes, mlp_only_layers=[0]))
    stored, renamed = load_file(folder / "model.safetensors"), {}
    for name, tensor in stored.items():
        if "gate_proj" in name:
            tensor = torch.cat([tensor, stored[name.replace("gate_proj", "up_proj")]])
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        if "up_proj" not in name:
            renamed[name] = tensor
    for index, block in enumerate(model.model.layers):
        first, second = (torch.nn.RMSNorm(64, 1e-6) for _ in range(2))
        for norm, name in ((first, "post1"), (second, "post2")):
            renamed[f"blocks.{index}.{name}.weight"] = norm.weight.data.normal_(1, 0.3)
        block.self_attn.register_forward_hook(lambda _, __, result, norm=first: (norm(result[0]), result[1]))
        block.mlp.register_forward_hook(lambda _, __, result, norm=second: norm(result))
    save_file(renamed, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=["Sandwich"])
    return model


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_with_its_own_names_and_post_norms(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install(tmp_path, "sandwich", SANDWICH)["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path)
    model = write_sandwich(tmp_path / "model")
    with LLM(tmp_path / "model", device="cpu", tensor_parallel_size=ranks, max_num_batched_tokens=24) as llm:
        oracle.assert_exact(model, oracle.greedy(llm, random_prompts(3, 40), 4))


def test_one_rank_has_no_reduce_in_its_plan(tiny):
    plan = inprocess.start(tiny, device="cpu").runner.plan
    assert not any(isinstance(spec, ReduceSpec) for spec in plan.operations)
    assert plan.model.captures_prefill


def test_a_profile_has_a_marker_for_each_sublayer(tiny):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        inprocess.greedy(tiny, random_prompts(5), 1, device="cpu", max_num_batched_tokens=16, max_num_seqs=1)
    markers = {event.name for event in profile.events() if event.name.startswith("layers.")}
    assert markers == {f"layers.{index}.{half}" for index in (0, 1) for half in ("attention", "feed_forward")}


def test_experts_that_skip_padding_get_the_positions(tmp_path, monkeypatch):
    seen, run = [], ReferenceMoe.__call__

    def call(kernel, x, packed, out, *, positions):
        seen.append(None if positions is None else positions.tolist())
        run(kernel, x, packed, out)

    monkeypatch.setattr(ReferenceMoe, "skips_padding", True)
    monkeypatch.setattr(ReferenceMoe, "__call__", call)
    inprocess.greedy(Tiny("qwen3_moe", tmp_path, mlp_only_layers=[]).folder, random_prompts(4), 1, device="cpu")
    # The last layer runs only on the token that is sampled from, so the batch's positions do not describe it.
    assert seen[-2:] == [[0, 1, 2, 3], None]


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_rope_scaling_overrides_the_type_in_rope_parameters(key):
    values = {"max_position_embeddings": 100, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    assert Rope(Config(values | {"rope_scaling": {key: "yarn", "factor": 4}}), 16).max_length == 400
