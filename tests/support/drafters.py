"""Tiny EAGLE-3 and DFlash checkpoints in their published layouts, and their forward passes in plain PyTorch.

Each is a function of a text and some drafts after it, which returns the logits from which each draft was to be picked.
Nothing is cached: every call starts from transformers' hidden states for the whole text.
"""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

from support import oracle
from support.checkpoints import VOCAB

LAYERS = 6
"""Of the model to draft for."""
HIDDEN, INNER, HEADS, KV_HEADS, HEAD, THETA, EPSILON = 64, 80, 4, 2, 16, 5000.0, 1e-5
_BLOCK = {
    **{"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INNER, "head_dim": HEAD},
    **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "hidden_act": "silu"},
    **{"rope_theta": THETA, "rms_norm_eps": EPSILON, "max_position_embeddings": 32, "sliding_window": None},
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _speculators(kind, drafts):
    proposals = [{"proposal_type": "greedy", "speculative_tokens": drafts}]
    return {"speculators_model_type": kind, "speculators_config": {"algorithm": kind, "proposal_methods": proposals}}


class _Drafter:
    def __init__(self, folder, target, config):
        self.folder, self.tensors, self._generator = folder, {}, torch.Generator().manual_seed(1)
        self._target = oracle.load(target).requires_grad_(False)
        self._target.model.norm = torch.nn.Identity()  # or the last of its hidden states would be normalised
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))

    def add(self, name, *shape):
        values = torch.randn(shape, generator=self._generator)
        self.tensors[f"{name}.weight"] = 1 + values / 4 if len(shape) == 1 else values / shape[1] ** 0.5

    def add_block(self, block, inputs, *, head_norm):
        for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            self.add(f"{block}.self_attn.{part}_proj", heads * HEAD, inputs)
        for part in "qk" * head_norm:
            self.add(f"{block}.self_attn.{part}_norm", HEAD)
        self.add(f"{block}.self_attn.o_proj", HIDDEN, HEADS * HEAD)
        self.add(f"{block}.mlp.gate_proj", INNER, HIDDEN)
        self.add(f"{block}.mlp.up_proj", INNER, HIDDEN)
        self.add(f"{block}.mlp.down_proj", HIDDEN, INNER)
        self.add(f"{block}.input_layernorm", HIDDEN)
        self.add(f"{block}.post_attention_layernorm", HIDDEN)

    def add_small_head(self, size):
        kept = torch.randperm(VOCAB, generator=self._generator)[:size].sort().values
        self.add("lm_head", size, HIDDEN)
        self.tensors["d2t"] = kept - torch.arange(size)
        self.tensors["t2d"] = torch.isin(torch.arange(VOCAB), kept)

    def save(self):
        save_file(self.tensors, self.folder / "model.safetensors", {"format": "pt"})

    def norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.tensors[f"{name}.weight"]

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def embed(self, tokens):
        return self.tensors.get("embed_tokens.weight", self._target.model.embed_tokens.weight)[tokens]

    def hidden_states(self, tokens, layers):
        """The inputs of these layers of the model."""
        found = self._target.model(input_ids=torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        return [found.hidden_states[layer][0] for layer in layers]

    def finish_block(self, block, residual, x, *, causal=True, window=None):
        """`x` is the attention's input at all positions. `residual` is that of the last few."""
        name, positions = f"{block}.self_attn", torch.arange(len(x))
        angles = (positions[:, None] * THETA ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)

        def heads(part):
            values = self.linear(f"{name}.{part}_proj", x).view(len(x), -1, HEAD).transpose(0, 1)
            if f"{name}.{part}_norm.weight" in self.tensors:
                values = self.norm(f"{name}.{part}_norm", values)
            if part != "v":
                low, high = values.chunk(2, -1)
                values = values * angles.cos() + torch.cat([-high, low], -1) * angles.sin()
            return values.repeat_interleave(HEADS // len(values), 0)

        distance = positions[:, None] - positions
        hidden = (distance < 0) & causal | (distance >= (window or len(x)))
        scores = (heads("q") @ heads("k").mT / HEAD**0.5).masked_fill(hidden, -torch.inf)
        attended = (scores.softmax(-1) @ heads("v")).transpose(0, 1).flatten(1)
        residual = residual + self.linear(f"{name}.o_proj", attended[-len(residual) :])
        x = self.norm(f"{block}.post_attention_layernorm", residual)
        inner = functional.silu(self.linear(f"{block}.mlp.gate_proj", x)) * self.linear(f"{block}.mlp.up_proj", x)
        return residual + self.linear(f"{block}.mlp.down_proj", inner)

    def logits(self, residual):
        own = self.norm("norm", residual) @ self.tensors.get("lm_head.weight", self._target.lm_head.weight).T
        if "t2d" not in self.tensors:
            return own
        logits = torch.full((len(own), VOCAB), -torch.inf)
        logits[:, self.tensors["t2d"]] = own
        return logits


class Eagle3(_Drafter):
    """`layout` is "authors", "specforge" (with EAGLE 3.1's norms) or "speculators" (with two Qwen3 blocks)."""

    def __init__(self, folder, target, layout):
        self._layout = layout
        one = _BLOCK | {"num_hidden_layers": 1, "model_type": "llama"}
        if layout == "authors":
            config = one | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 100}
            self._layers, self._blocks = [2, LAYERS // 2, LAYERS - 3], ["midlayer"]
        elif layout == "specforge":
            config = one | {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True, "norm_output": True}
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}
            self._layers, self._blocks = [1, 3, 6], ["midlayer"]
        else:
            blocks = {"num_hidden_layers": 2, "model_type": "qwen3", "layer_types": [_SLIDING, _FULL]}
            config = _speculators("eagle3", 4) | {"architectures": ["Eagle3Speculator"], "draft_vocab_size": 100}
            config |= {"transformer_layer_config": _BLOCK | blocks | {"sliding_window": 7}, "norm_before_fc": True}
            config |= {"eagle_aux_hidden_state_layer_ids": [4, 0, 1], "target_hidden_size": None}
            self._layers, self._blocks = [4, 0, 1], ["layers.0", "layers.1"]
        super().__init__(folder, target, config)
        self.add("fc", HIDDEN, 3 * HIDDEN)
        self.add("norm", HIDDEN)
        self.add(f"{self._blocks[0]}.hidden_norm", HIDDEN)
        for index, block in enumerate(self._blocks):
            self.add_block(block, HIDDEN if index else 2 * HIDDEN, head_norm=layout == "speculators")
        if layout == "specforge":
            self.add("lm_head", VOCAB, HIDDEN)
            for index in range(3):
                self.add(f"fc_norm.{index}", HIDDEN)
        else:
            self.add_small_head(100)
        if layout == "speculators":
            self.add("embed_tokens", VOCAB, HIDDEN)
            self.add("input_norm", 3 * HIDDEN)
        self.save()

    def __call__(self, text, drafts, size=None):
        parts = self.hidden_states(text[:-1], self._layers)
        if self._layout == "specforge":
            parts = [self.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
        speculators, joined = self._layout == "speculators", torch.cat(parts, 1)
        states = self.linear("fc", self.norm("input_norm", joined) if speculators else joined)
        (first, *others), outputs = self._blocks, []
        for count in range(len(drafts)):
            tokens = self.norm(f"{first}.input_layernorm", self.embed(text[1:] + drafts[:count]))
            normed = self.norm(f"{first}.hidden_norm", states)
            x = torch.cat([tokens, normed], 1)
            residual = self.finish_block(first, normed if speculators else states, x, window=speculators and 7)
            for block in others:
                residual = self.finish_block(block, residual, self.norm(f"{block}.input_layernorm", residual))
            outputs.append(residual[-1:])
            following = self.norm("norm", outputs[-1]) if self._layout == "specforge" else outputs[-1]
            states = torch.cat([states, following])
        return self.logits(torch.cat(outputs))


class DFlash(_Drafter):
    """`layout` is "authors", or "speculators" (with a window, and an embedding and a small head of its own)."""

    MASK = 258

    def __init__(self, folder, target, layout):
        blocks = _BLOCK | {"num_hidden_layers": 2, "model_type": "qwen3", "layer_types": [_FULL, _FULL]}
        config = {"architectures": ["DFlashDraftModel"], "block_size": 5}
        if layout == "authors":
            config |= blocks | {"num_target_layers": LAYERS}
            config["dflash_config"] = {"mask_token_id": self.MASK, "target_layer_ids": [0, 2, 3, 5]}
            self._windows = [None, None]
        else:
            blocks |= {"layer_types": [_SLIDING, _FULL], "sliding_window": 7}
            config |= _speculators("dflash", 4) | {"transformer_layer_config": blocks, "draft_vocab_size": 100}
            config |= {"mask_token_id": self.MASK, "aux_hidden_state_layer_ids": [1, 3, 4, 6]}
            config["sliding_window_non_causal"] = False
            self._windows = [7, None]
        super().__init__(folder, target, config)
        self.add("fc", HIDDEN, 4 * HIDDEN)
        self.add("hidden_norm", HIDDEN)
        self.add("norm", HIDDEN)
        for index in range(2):
            self.add_block(f"layers.{index}", HIDDEN, head_norm=True)
        if layout == "speculators":
            self.add("embed_tokens", VOCAB, HIDDEN)
            self.add_small_head(100)
        self.save()

    def __call__(self, text, drafts, size):
        """`size` is the number of all the step's drafts, which the earlier ones see."""
        joined = torch.cat(self.hidden_states(text[:-1], [1, 3, 4, 6]), 1)
        context = self.norm("hidden_norm", self.linear("fc", joined))
        residual = self.embed([text[-1]] + [self.MASK] * size)
        for index, window in enumerate(self._windows):
            x = torch.cat([context, self.norm(f"layers.{index}.input_layernorm", residual)])
            residual = self.finish_block(f"layers.{index}", residual, x, causal=bool(window), window=window)
        return self.logits(residual[1 : 1 + len(drafts)])


class DraftModel:
    """A checkpoint that transformers runs."""

    def __init__(self, folder, model=None):
        self.folder, self._model = folder, model or oracle.load(folder)

    @torch.inference_mode()
    def __call__(self, text, drafts, size=None):
        return self._model(input_ids=torch.tensor([text + drafts[:-1]]), use_cache=False).logits[0, len(text) - 1 :]
