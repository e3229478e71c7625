"""Tiny checkpoints that see images, each with a text model, a tower, a tokenizer and processor files."""

import copy
import functools
import importlib
import json
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from engine.config.options import merged
from engine.layers import Config, Context, Parallel
from engine.model.checkpoint.readers import DummyReader, FileReader, check_tensors
from engine.model.quantization.settings import Quantization
from engine.planner.ranking import rank
from engine.platform.machine import cpu
from engine.platform.registry import Registry
from support import tiny
from support.checkpoints import END, _byte_tokenizer

IMAGE, START, STOP = END + 1, END + 2, END + 3
"""The ids of a model's first three `specials`."""

_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TOWER = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
_VOCAB = {"vocab_size": 288}


def _model(base, tower, text=None, **keys):
    config = merged(tiny.MODELS[base][0], {"text_config": _VOCAB | (text or {})})
    return config | {"vision_config": tower, **keys}


def _mistral(base):
    tower = _TOWER | {"model_type": "pixtral", "image_size": 140, "patch_size": 14, "hidden_act": "silu"}
    return {
        "config": _model(base, tower | {"head_dim": 24, "rope_theta": 100.0}, image_token_index=IMAGE),
        "specials": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "marker": "[IMG]",
        "settings": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 140}},
    }


def _qwen(base, text=None, taps=(), **keys):
    tower = {"depth": 3 if taps else 2, "hidden_size": 96, "intermediate_size": 80, "num_heads": 4, "patch_size": 16}
    tower |= {"num_position_embeddings": 36, "out_hidden_size": 64, "deepstack_visual_indexes": list(taps)}
    keys |= {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": STOP}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "merge_size": 2}
    return {
        "config": _model(base, tower, text, video_token_id=STOP + 1, **keys),
        "specials": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "settings": settings | _HALF | {"size": {"shortest_edge": 8192, "longest_edge": 32768}},
    }


def _qwen3_vl(kind, architecture, text):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = text | _VOCAB | {"model_type": f"{kind}_text", "rope_theta": 100, "rope_scaling": rope}
    keys = {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": kind}
    return _qwen("qwen3_5", taps=(0, 1), text_config=text | {"num_hidden_layers": 3}, tie_word_embeddings=False, **keys)


_MOONVIT = _TOWER | {"pos_emb_height": 6, "pos_emb_width": 6}
_GEMMA4 = _TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 4, "head_dim": 24, "standardize": True}
_GEMMA4 |= {"position_embedding_size": 256, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
# `marker` is what the chat template writes for a picture, and `settings` is preprocessor_config.json.
MODELS = {
    "ministral3": _mistral("ministral3"),
    "mistral4": _mistral("mistral4"),
    "qwen3_5": _qwen("qwen3_5", tiny._TWO_ATTENTIONS),
    "qwen3_5_moe": _qwen("qwen3_5_moe", tiny._TWO_ATTENTIONS),
    "qwen3_vl": _qwen3_vl("qwen3_vl", "Qwen3VL", tiny._QWEN),
    "qwen3_vl_moe": _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoe", tiny._QWEN_MOE),
    "gemma3": {
        "config": _model(
            "gemma3",
            _TOWER | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
            **{"mm_tokens_per_image": 16, "image_token_index": IMAGE},
            **{"boi_token_index": START, "eoi_token_index": STOP},
        ),
        "specials": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "marker": "<start_of_image>",
        "settings": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 112, "width": 112}}
        | {"resample": 2, "image_seq_length": 16, "do_pan_and_scan": None, **_HALF},
    },
    "gemma4": {
        "config": _model(
            "gemma4",
            _GEMMA4,
            {"use_bidirectional_attention": "vision"},
            **{"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": STOP},
        ),
        "specials": ["<|image|>", "<|image>", "<image|>"],
        "marker": "<|image|>",
        "settings": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 16, "max_soft_tokens": 70},
    },
    "kimi_k25": {
        "config": _model("kimi_k25", _MOONVIT, projection_hidden_size=96, image_token_id=IMAGE),
        "specials": ["<|media_pad|>", "<|media_begin|>", "<|media_end|>", "<|media_content|>"],
        "marker": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        "settings": {
            "media_proc_cfg": _HALF
            | {"patch_size": 14, "merge_kernel_size": 2, "in_patch_limit": 120, "patch_limit_on_one_side": 512}
        },
    },
    "smolvlm": {
        "config": {
            **{"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3", "scale_factor": 2},
            **{"image_token_id": IMAGE, "pad_token_id": 0, "tie_word_embeddings": False},
            "text_config": tiny._QWEN | _VOCAB | {"model_type": "llama", "num_attention_heads": 4},
            "vision_config": _TOWER | {"image_size": 64, "patch_size": 16},
        },
        "specials": ["<image>", "<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)],
        "marker": "<image>",
        "settings": {"image_processor_type": "Idefics3ImageProcessor", "resample": 1, **_HALF}
        | {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
    },
}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN_TOWER |= {"num_position_embeddings": 2304}
_QWEN_AREAS = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}


def _published(name, text, tower, settings, **keys):
    """A published tower and its processor, before a text model that has only the published width."""
    changes = {"text_config": {"hidden_size": text}, "vision_config": tower, **keys}
    return merged(MODELS[name]["config"], changes), merged(MODELS[name]["settings"], settings)


# name: (config.json, preprocessor_config.json)
PUBLISHED = {
    "Mistral-Small-4": _published(
        "mistral4",
        4096,
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        | {"head_dim": 64, "image_size": 1540, "rope_theta": 10000.0},
        {"size": {"longest_edge": 1540}},
    ),
    "Kimi-K2.7": _published(
        "kimi_k25",
        7168,
        _SIGLIP | {"pos_emb_height": 64, "pos_emb_width": 64},
        {"media_proc_cfg": {"in_patch_limit": 16384}},
        projection_hidden_size=1152,
    ),
    "Qwen3.5-27B": _published("qwen3_5", 5120, _QWEN_TOWER | {"out_hidden_size": 5120}, _QWEN_AREAS),
    "Qwen3-VL-8B": _published(
        "qwen3_vl", 4096, _QWEN_TOWER | {"out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]}, _QWEN_AREAS
    ),
    "Gemma-3-27B": _published(
        "gemma3",
        5376,
        _SIGLIP | {"image_size": 896},
        {"size": {"height": 896, "width": 896}, "image_seq_length": 256},
        mm_tokens_per_image=256,
    ),
    "Gemma-4-31B": _published(
        "gemma4",
        5376,
        _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "position_embedding_size": 10240},
        {"max_soft_tokens": 280},
    ),
    "SmolVLM-256M": _published(
        "smolvlm",
        576,
        {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
        | {"image_size": 512},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        scale_factor=4,
    ),
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKER }}{% endfor %}{% endif %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
IN_TOWER = re.compile(r"vision|visual|multi_modal|mm_projector|connector")
# Where save_pretrained does not restore the published names.
_RENAMES = {
    "gemma3": [(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")],
    "kimi_k25": [
        (r"language_model\.model\.blocks\.", "language_model.model.layers."),
        (r"model\.mm_projector\.", "mm_projector."),
        (r"encoder\.patch_embed\.", "patch_embed."),
    ],
}
_KIMI_KEYS = {"pos_emb_height": "init_pos_emb_height", "pos_emb_width": "init_pos_emb_width"}


def picture(width, height, seed=0):
    """Coloured tiles over gradients, so that no two patches are alike."""
    y, x = np.mgrid[:height, :width]
    tiles = np.random.default_rng([width, height, seed]).integers(0, 156, (height // 11 + 1, width // 17 + 1, 3))
    gradients = np.stack([x * 100 // width, y * 100 // height, (x + 2 * y) % 100], axis=-1)
    return Image.fromarray((tiles[y // 11, x // 17] + gradients).astype(np.uint8))


def _draw(name, shape, kind):
    if not IN_TOWER.search(name):
        weight = tiny._draw(name, shape, kind in (*tiny._ZERO_CENTRED, "gemma3"))
        return weight * tiny._GAINS.get(kind, {}).get(name.removesuffix(".weight").split(".")[-1], 1)
    values = torch.randn(shape, generator=tiny._generator(name))
    if name.endswith("bias") or "mm_soft_emb_norm" in name:
        values *= 0.25
    elif len(shape) == 1:
        values = (1 + 0.25 * values) * (0.25 if "k_norm" in name else 1)  # Gemma 4 does not scale its scores
    elif not re.search(r"pos_emb|position_embedding", name):
        values *= math.prod(shape[1:]) ** -0.5
    return values.bfloat16()


def _kimi_inputs(limits, images):
    """Written here, because transformers' processor for Kimi needs torchvision."""
    patches, grids = [], []
    for image in images:
        width, height = image.size
        side = 14 * limits["patch_limit_on_one_side"]
        area = math.sqrt(limits["in_patch_limit"] / (max(1, width // 14) * max(1, height // 14)))
        scale = min(1, area, side / width, side / height)
        width, height = max(1, int(width * scale)), max(1, int(height * scale))
        x = torch.from_numpy(np.array(image.resize((width, height), Image.BICUBIC))).permute(2, 0, 1)
        x = torch.nn.functional.pad(x, (0, -width % 28, 0, -height % 28)) / 127.5 - 1
        grids.append([1, x.shape[1] // 14, x.shape[2] // 14])
        patches.append(x.unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 0, 3, 4).flatten(0, 1))
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


def _tiled_text(rows, columns, tile):
    around = "<fake_token_around_image>"
    lines = ["".join(f"{around}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) + "\n" for r in range(rows)]
    return "".join(lines) + "\n" * bool(rows) + f"{around}<global-img>{tile}{around}"


def transformers_inputs(config, settings, images):
    """transformers' arguments for these pictures, and for each, the text that replaces its placeholder."""
    kind, settings = config["model_type"], dict(settings)
    if kind == "kimi_k25":
        inputs = _kimi_inputs(settings["media_proc_cfg"], images)
        return inputs, ["<|media_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
    # From its own module, because transformers 5.17's top level wants torchvision for Idefics 3's.
    name = settings.pop("image_processor_type")
    model = name.removesuffix("ImageProcessor").lower().replace("vl", "_vl")
    module = importlib.import_module(f"transformers.models.{model}.image_processing_pil_{model}")
    processor = getattr(module, f"{name}Pil")
    if kind == "mistral3":
        inputs = dict(processor(**settings | {"patch_size": {"height": 28, "width": 28}})(images, return_tensors="pt"))
        sizes = inputs["image_sizes"].tolist()
        return inputs, ["[IMG_BREAK]".join(["[IMG]" * (w // 28)] * (h // 28)) + "[IMG_END]" for h, w in sizes]
    if kind == "idefics3":
        inputs = dict(processor(**settings)([images], return_tensors="pt", return_row_col_info=True))
        tower = config["vision_config"]
        tile = "<image>" * (tower["image_size"] // tower["patch_size"] // config["scale_factor"]) ** 2
        grids = zip(inputs.pop("rows")[0], inputs.pop("cols")[0], strict=True)
        return inputs, [_tiled_text(rows, columns, tile) for rows, columns in grids]
    inputs = dict(processor(**settings)(images, return_tensors="pt"))
    if kind == "gemma3":
        text = f"\n\n<start_of_image>{'<image_soft_token>' * config['mm_tokens_per_image']}<end_of_image>\n\n"
        return {"pixel_values": inputs["pixel_values"]}, [text] * len(images)
    if kind == "gemma4":
        return inputs, [f"<|image>{'<|image|>' * int(n)}<image|>" for n in inputs.pop("num_soft_tokens_per_image")]
    return inputs, ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]


def transformers_model(config):
    """With transformers' own initial weights."""
    values = copy.deepcopy(config)
    parsed = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    return transformers.AutoModelForImageTextToText.from_config(parsed).eval()


def randomize_tower(model):
    """Gives a model's tower the kind of weights that a `TinyVision` has, and returns those by name."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if IN_TOWER.search(name)}
    for name, tensor in tensors.items():
        tensor.copy_(_draw(name, tensor.shape, model.config.model_type))
    return tensors


def on_device(model, inputs):
    return {key: x.to(model.device, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}


@torch.inference_mode()
def transformers_features(model, inputs):
    """What a `Tower` returns for the one picture of these inputs."""
    output = model.model.get_image_features(**on_device(model, inputs), return_dict=True)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    parts = [torch.cat(list(part)) if isinstance(part, tuple | list) else part for part in parts]
    return torch.cat([part.flatten(0, -2) for part in parts], dim=1)


class WithImages:
    """transformers' model with the pictures of one prompt. It stands for the model in `oracle`'s functions."""

    def __init__(self, model, inputs):
        self.model, self.inputs, self.device = model, inputs, model.device

    def __call__(self, input_ids, **options):
        kind, inputs = self.model.config.model_type, on_device(self.model, self.inputs)
        if inputs and kind.startswith(("qwen", "gemma")):
            inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (input_ids == IMAGE).long()
        if hasattr(self.model.model, "rope_deltas"):
            self.model.model.rope_deltas = None  # or the last prompt's offset would carry over
        return self.model(input_ids=input_ids, **inputs, **options)


class TinyVision(tiny.Tiny):
    """One of `MODELS`, written to `self.folder`. `load` gives transformers on the same weights.

    Its tokenizer has single bytes, `<end>` and the model's `specials`. A chat is rendered as
    `user: TEXT<end>assistant: `, with `marker` for each picture.
    """

    def __init__(self, name, folder, **changes):
        model = MODELS[name]
        self._config = merged(model["config"], changes)
        self.marker, self.settings = model["marker"], model["settings"]
        self.folder, self._plain = folder / "published", folder / "plain"
        kind = self._config["model_type"]
        self.placeholder = self.marker if kind == "gemma3" else model["specials"][0]
        with tempfile.TemporaryDirectory() as saved:
            transformers_model(self._config).save_pretrained(saved)
            shapes = {key: tensor.shape for key, tensor in load_file(Path(saved, "model.safetensors")).items()}
        self.tensors = {}
        for key, shape in shapes.items():
            for pattern, published in _RENAMES.get(kind, ()):
                key = re.sub(pattern, published, key)
            self.tensors[key] = _draw(key, shape, kind)
        self.config = self._config | {"dtype": "bfloat16"}
        if kind == "kimi_k25":  # in its publisher's keys
            tower = {_KIMI_KEYS.get(key, f"vt_{key}"): value for key, value in self.config["vision_config"].items()}
            self.config |= {"vision_config": tower, "media_placeholder_token_id": self.config.pop("image_token_id")}
        tiny._write(self._plain, self._config, self.tensors)
        tiny._write(self.folder, self.config, self.tensors)
        (self.folder / "preprocessor_config.json").write_text(json.dumps(self.settings))
        self.tokenizer = _byte_tokenizer()
        self.tokenizer.add_tokens(model["specials"], special_tokens=True)
        self.tokenizer.chat_template = _TEMPLATE.replace("MARKER", json.dumps(self.marker))
        self.tokenizer.save_pretrained(self.folder)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def inputs(self, images, **settings):
        """As `transformers_inputs`, with these changes to preprocessor_config.json."""
        return transformers_inputs(self._config, self.settings | settings, images) if images else ({}, [])

    def prompt(self, model, text, images, **settings):
        """For a text with a placeholder for each picture: its expanded token ids, and `model` with the pictures."""
        inputs, expansions = self.inputs(images, **settings)
        first, *rest = text.split(self.placeholder)
        expanded = first + "".join(run + after for run, after in zip(expansions, rest, strict=True))
        return self.encode(expanded), WithImages(model, inputs)


registry = functools.cache(Registry.load)


def vision_of(config):
    return registry().architecture(config["architectures"]).vision


def make_processor(config, settings, **kwargs):
    return vision_of(config).processor(Config(config), settings, kwargs)


class OurTower:
    """One rank's tower and its processor, without the rest of the engine.

    Its weights are those in `folder`, or else dummy ones. Its kernels are `plugin`'s, or else the references.
    """

    def __init__(
        self,
        config,
        settings,
        folder=None,
        *,
        dtype=torch.float32,
        device="cpu",
        parallel=None,
        plugin=None,
        target=None,
    ):
        self.device = torch.device(device)
        files = sorted(folder.glob("*.safetensors")) if folder else ()
        reader = FileReader(files, self.device, 1) if folder else DummyReader(self.device, 1)
        held = reader.names if folder else ()
        quantization = Quantization(config.get("quantization_config"), held, registry().weight_formats())
        context = Context(dtype, dtype, 16, quantization, parallel or Parallel())
        self.processor = make_processor(config, settings)
        self.tower = vision_of(config).tower(Config(config), context, self.processor)
        self.layers = context.layers
        if folder:
            headers = {name: entry for name, entry in reader.headers.items() if IN_TOWER.search(name)}
            check_tensors(headers, [part for layer in self.layers for part in layer.stored], ())
        plugins = [registry().plugins[name] for name in ("reference", plugin) if name]
        specs = dict.fromkeys(layer.spec for layer in self.layers if layer.spec)
        self.operations = {spec: rank(spec, target or cpu(), plugins, registry()) for spec in specs}
        for layer in self.layers:
            layer.load(reader, self.operations[layer.spec].kernel if layer.spec else None)

    @torch.inference_mode()
    def encode(self, processed):
        return self.tower(torch.from_numpy(processed.pixels).to(self.device), processed.grid)

    def __call__(self, image):
        return self.encode(self.processor(image))


def side_by_side(config, settings, dtype, device, **options):
    """transformers' model in fp32, and our tower on the same random weights, under transformers' own names."""
    with torch.device(device):
        model = transformers_model(config).float()
    with tempfile.TemporaryDirectory() as folder:
        save_file({name: x.bfloat16() for name, x in randomize_tower(model).items()}, Path(folder, "model.safetensors"))
        return model, OurTower(config, settings, Path(folder), dtype=dtype, device=device, **options)


def rounded(model, dtype):
    """A copy with its weights in `dtype`. As after `from_pretrained`, its RoPE frequencies stay in fp32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model
