"""Gives a tiny checkpoint an MTP layer under its publisher's names, and runs it in plain PyTorch."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.tiny import Tiny

# The block; the projection; the norms of the token, of the state and of the result.
_DEEPSEEK = "model.layers.2"
_NAMES = {
    "deepseek": (_DEEPSEEK, *(f"{_DEEPSEEK}.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))),
    "qwen3": ("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
}
_NAMES["glm4"] = _NAMES["deepseek"]
_ONE_BLOCK = {
    "deepseek": {"first_k_dense_replace": 0},
    "qwen3": {"layer_types": ["full_attention"]},
    "glm4": {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]},
}


def _tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(folder, tensors):
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Predicting(Tiny):
    """The layer's block and final norm are those of a second model, of one layer, which transformers can run."""

    def __init__(self, name, folder, **shape):
        super().__init__(name, folder, **shape)
        family = name.partition("_")[0]
        block, projection, token_norm, state_norm, final_norm = _NAMES[family]
        config, changes = json.loads((self.folder / "config.json").read_text()), _ONE_BLOCK[family]
        changes = changes | {"num_hidden_layers": 1}
        trunk = "model"
        if "text_config" in config:
            config, changes, trunk = config["text_config"], {"text_config": changes}, "model.language_model"
        self._layer = Tiny(name, folder / "layer", salt="predictor.", **shape, **changes)
        size, generator = config["hidden_size"], torch.Generator()
        self._offset = family == "qwen3"
        self._projection = torch.randn(size, 2 * size, generator=generator.manual_seed(0)) / size**0.5
        self._gains = 1 + torch.randn(2, size, generator=generator) / 4
        own, self.tensors = _tensors(self._layer.folder), _tensors(self.folder)
        self.tensors |= {key.replace(f"{trunk}.layers.0", block): own[key] for key in own if "layers.0." in key}
        self.tensors[f"{final_norm}.weight"], self.tensors[f"{projection}.weight"] = (
            own[f"{trunk}.norm.weight"],
            self._projection,
        )
        for norm, gains in zip((token_norm, state_norm), self._gains, strict=True):
            self.tensors[f"{norm}.weight"] = gains - int(self._offset)
        if family != "qwen3":
            self.tensors[f"{block}.embed_tokens.weight"] = self.tensors["model.embed_tokens.weight"].clone()
            self.tensors[f"{block}.shared_head.head.weight"] = self.tensors["lm_head.weight"].clone()
        rewrite(self.folder, self.tensors)

    def drafter(self):
        """A function from a text and some drafts after it to the logits from which each draft was to be picked."""
        model, layer = self.load(), self._layer.load().model

        def normed(x, gains):
            return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gains

        @torch.inference_mode()
        def logits(text, drafts):
            states = model.model(input_ids=torch.tensor([text[:-1]]), use_cache=False).last_hidden_state[0]
            for count in range(len(drafts)):
                embedded = model.get_input_embeddings()(torch.tensor(text[1:] + drafts[:count]))
                joined = torch.cat([normed(embedded, self._gains[0]), normed(states, self._gains[1])], dim=1)
                own = layer(inputs_embeds=(joined @ self._projection.T)[None], use_cache=False).last_hidden_state[0]
                states = torch.cat([states, own[-1:]])
            return model.lm_head(states[len(text) - 1 :])

        return logits
