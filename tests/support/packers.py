"""One tiny Qwen3 MoE, quantized by each format's own library, beside the weights as that library reads them back.

`pack_all` runs this file as a program. The libraries are installed without their dependencies, and the
stand-ins for those must not reach other tests.
"""

import copy
import gc
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig, PreTrainedModel

from support.checkpoints import edit_json, write_checkpoint

LIBRARIES = ("auto_round", "awq", "compressed_tensors", "gptqmodel", "modelopt", "quark")
# k_proj is half a block of 128 rows, and the dense MLP has three blocks.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "mlp_only_layers": [0]}
KEPT = ["lm_head", "model.layers.1.mlp.gate"]


def pack_all(folder):
    """Writes `folder/VARIANT/packed` and `folder/VARIANT/plain` for every variant."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
    environment |= {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    # In the folder, because the libraries leave logs where they run.
    subprocess.run([sys.executable, "-m", __name__], cwd=folder, env=environment, check=True)


def _import_libraries():
    """Their top modules import whole toolkits, of which packing needs little."""
    for name in ("auto_round", "awq", "awq.models", "awq.modules.linear", "gptqmodel", "gptqmodel.models"):
        top, *inner = name.split(".")
        root = sys.modules[top].__path__[0] if inner else importlib.util.find_spec(top).submodule_search_locations[0]
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(root, *inner))]
    sys.modules["gptqmodel"].DEBUG_ON = False
    sys.modules["pcre"] = importlib.import_module("re")
    rounding = importlib.import_module("compressed_tensors.quantization").FP4_E2M1_DATA.cast_to_fp4
    # Quark would compile C++, from which it needs only the rounding to FP4.
    kernels = mock.MagicMock()
    kernels.kernel_ext.fake_quantize_to_low_precision_fp = lambda values, *_: rounding(values.clone())
    sys.modules["quark.torch.kernel.hw_emulation.extensions"] = kernels
    slow = "quark.torch.utils.llm.module_replacement.quark_experts"  # imports every model of transformers
    _import_with(["quark.torch"], ["scipy", "scipy.linalg", "quark.torch.export.onnx", slow])
    absent = [
        "accelerate",
        "accelerate.utils",
        "device_smi",
        "logbar",
        "gptqmodel.utils.cpp",
        "gptqmodel.utils.importer",
    ]
    _import_with(["awq.modules.linear.gemm", "gptqmodel.utils.model"], absent)
    absent = ["accelerate", "accelerate.utils", "cpuinfo", "datasets"]
    _import_with([f"auto_round.export.export_to_{form}.export" for form in ("autoround", "awq")], absent)
    absent = [
        "omegaconf",
        "pulp",
        *(f"scipy{part}" for part in ("", ".interpolate", ".optimize", ".spatial", ".stats")),
    ]
    _import_with(["modelopt.torch.quantization", "modelopt.torch.export"], absent)


def _import_with(names, absent):
    sys.modules.update({name: mock.MagicMock() for name in absent})
    for name in names:
        importlib.import_module(name)
    for name in absent:
        del sys.modules[name]


def _linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


class _Linears(PreTrainedModel):
    """The weights under their names on disk. transformers would stack the experts."""

    def __init__(self, weights):
        super().__init__(PreTrainedConfig())
        for name, weight in weights.items():
            *path, last = name.split(".")
            parent = self
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            parent.add_module(last, _linear(weight))
        self.post_init()

    def _init_weights(self, module):
        pass


def _order(name, columns, group, shuffled):
    """Each column's group. Weights with the same input get the same order, as they do from calibration."""
    groups = torch.arange(columns, dtype=torch.int32) // group
    parent, _, last = name.rpartition(".")
    generator = torch.Generator().manual_seed(zlib.crc32(parent.encode()) + (last in ("o_proj", "down_proj")))
    return groups[torch.randperm(columns, generator=generator)] if shuffled else groups


def _rounded(weight, groups, symmetric, bits=4):
    """The weight on a grid of 2 ** bits steps, with that grid's scales and zero points as [rows, groups]."""
    members = weight[:, groups.argsort()].unflatten(1, (int(groups.max()) + 1, -1))
    low, high = members.amin(-1), members.amax(-1)
    top = 2**bits - 1
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    if not symmetric:
        zeros[3::29], zeros[5::31] = 0, top  # the extremes, where the formats' offsets wrap
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def _awq(weights, group):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    stored, plain = {}, {}
    for name in weights.keys() - KEPT:
        weight, scales, zeros = _rounded(weights[name], _order(name, weights[name].shape[1], group, False), False)
        layer = WQLinear_GEMM.from_linear(_linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
        stored |= layer.state_dict(prefix=f"{name}.")
        plain[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
        assert torch.equal(plain[name], weight)
    return AwqConfig(q_group_size=group, modules_to_not_convert=["mlp.gate"]).to_transformers_dict(), stored, plain


def _gptq(weights, bits=4, **settings):
    from gptqmodel.nn_modules.qlinear import PackableQuantLinear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, stored, plain = QuantizeConfig(bits=bits, offload_to_disk=False, **settings), {}, {}
    for name in weights.keys() - KEPT:
        if config.dynamic_get(name) is False:
            continue
        (rows, columns), size = weights[name].shape, config.dynamic_get(name, "group_size", config.group_size)
        groups = _order(name, columns, columns if size == -1 else size, config.desc_act)
        weight, scales, zeros = _rounded(weights[name], groups, config.sym, bits)
        layer = TorchLinear(bits, size, config.sym, config.desc_act, columns, rows)
        layer.pack_original(_linear(weight), scales, zeros, groups)
        PackableQuantLinear.post_init(layer)  # the subclass would compile
        plain[name] = PackableQuantLinear.dequantize_weight(layer.float()).T
        assert torch.equal(plain[name], weight)
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        stored |= layer.half().state_dict(prefix=f"{name}.")
    return config.to_dict(), stored, plain


def _compressed(weights, *schemes):
    """A scheme is (targets, the name of a preset, changes to its weights)."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, groups = _Linears(weights), {}
    for targets, preset, changes in schemes:
        scheme = library.preset_name_to_scheme(preset, targets)
        scheme.weights = library.QuantizationArgs(**scheme.weights.model_dump() | changes)
        groups[f"group_{len(groups)}"] = scheme
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=KEPT))
    for name in weights.keys() - KEPT:
        layer, weight = model.get_submodule(name), weights[name]
        settings, grid = layer.quantization_scheme.weights, layer.weight_scale.shape
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = _order(name, weight.shape[1], settings.group_size, True)
            weight = weight[:, layer.weight_g_idx.argsort()]
        members = (
            weight.view(1, 1, 1, -1)
            if len(grid) == 1
            else weight.view(grid[0], -1, grid[1], weight.shape[1] // grid[1])
        )
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            # A power of two, so that the library's division and our multiplication agree to the bit.
            overall.data = generate_gparam(weight.min(), weight.max()).log2().floor().exp2()
            layer.input_global_scale.data.fill_(3)
        scales, zeros = calculate_qparams(members.amin((1, 3)), members.amax((1, 3)), settings, overall)
        layer.weight_scale.data, layer.weight_zero_point.data = scales.view(grid), zeros.view(grid)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as saved:
        compressor.update_config(saved)
        config = json.loads(Path(saved, "config.json").read_text())["quantization_config"]
    for layer in map(model.get_submodule, weights.keys() - KEPT):
        if (settings := layer.quantization_scheme.weights).strategy == "block":
            # `decompress_model` guesses the strategy from the scales' shape, wrongly for a single block.
            layer.weight.data = library.dequantize(layer.weight, layer.weight_scale, args=settings)
            del layer.quantization_scheme
    compressor.decompress_model(model)
    return config, stored, {name: model.get_submodule(name).weight.data for name in weights}


def _quark(weights, usual, special=None):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as library

    def scheme(kind):
        spec = {
            "mxfp4": partial(library.OCP_MXFP4Spec, ch_axis=-1),
            "channel": partial(library.FP8E4M3PerChannelSpec, ch_axis=0),
            "tensor": library.FP8E4M3PerTensorSpec,
        }[kind]
        weight, inputs = (spec(is_dynamic=each).to_quantization_spec() for each in (False, True))
        return library.QLayerConfig(weight=weight, input_tensors=inputs)

    layers = {pattern: scheme(kind) for pattern, kind in (special or {}).items()}
    quantizer = ModelQuantizer(library.QConfig(scheme(usual), layer_quant_config=layers, exclude=list(KEPT)))
    model = quantizer.freeze(quantizer.quantize_model(_Linears(weights)))
    plain = {name: model.get_submodule(name).weight.data.clone() for name in weights}
    with tempfile.TemporaryDirectory() as saved:
        export_safetensors(model, saved)
        config = json.loads(Path(saved, "config.json").read_text())["quantization_config"]
        return config, {name: each.clone() for name, each in load_file(Path(saved, "model.safetensors")).items()}, plain


def _quark_blocks(weights):
    """Quark does not make blocks of FP8. It describes those that a checkpoint came with."""
    from quark.torch.quantization.config import config as library
    from quark.torch.quantization.observer.observer import PerBlock2DMinMaxObserver

    spec = library.FP8E4M3PerTensorSpec().to_quantization_spec()
    spec.qscheme, spec.block_size, spec.observer_cls = (
        library.QSchemeType.per_block,
        [128, 128],
        PerBlock2DMinMaxObserver,
    )
    _, stored, plain = _everywhere("FP8_BLOCK")(weights)
    return library.QConfig(library.QLayerConfig(weight=spec), exclude=list(KEPT)).to_dict(), stored, plain


def _auto_round(weights, packing, sym, special=None):
    exporter = importlib.import_module(
        f"auto_round.export.export_to_{'awq' if 'awq' in packing else 'autoround'}.export"
    )
    usual = {"bits": 4, "group_size": 64, "sym": sym, "data_type": "int"}
    model, plain = _Linears(weights), {}
    for name in weights.keys() - KEPT:
        own = usual | next((changes for key, changes in (special or {}).items() if re.search(key, name)), {})
        if own["bits"] < 16:
            layer, groups = model.get_submodule(name), _order(name, weights[name].shape[1], own["group_size"], False)
            plain[name], layer.scale, layer.zp = _rounded(weights[name], groups, sym, own["bits"])
            layer.weight.data = plain[name].clone()
            vars(layer).update(own, act_bits=16)
            exporter.pack_layer(name, model, packing, "cpu")
    stored = {name: each for name, each in model.state_dict().items() if not name.endswith(".weight")}
    return usual | {"quant_method": "auto-round", "packing_format": packing, "extra_config": special}, stored, plain


def _modelopt(weights, usual, special=None):
    """`usual` names a preset, and `special` maps wildcards to others."""
    from modelopt.torch import quantization as library
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.export.quant_utils import get_quant_config, postprocess_state_dict
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from modelopt.torch.quantization import qtensor

    model, settings, plain = _Linears(weights), copy.deepcopy(getattr(library, f"{usual}_CFG")), {}
    for wildcard, preset in (special or {}).items():
        for entry in getattr(library, f"{preset}_CFG")["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                settings["quant_cfg"].append(entry | {"quantizer_name": wildcard + entry["quantizer_name"]})
    library.quantize(model, settings, lambda _: [model.get_submodule(name)(each[:1]) for name, each in weights.items()])
    config = get_quant_config(model)
    for name in weights.keys() - KEPT:
        _export_quantized_weight(layer := model.get_submodule(name), torch.float32)
        codes, scale = layer.weight.data, layer.weight_scale
        blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
        if codes.dtype == torch.uint8:
            kind, more = qtensor.NVFP4QTensor, {"double_scale": layer.weight_scale_2, "block_sizes": {-1: 16}}
        elif scale.dtype == torch.uint8:
            kind, more = qtensor.MXFP8QTensor, {}
        else:
            kind, more = qtensor.FP8QTensor, {"block_sizes": blocks}
            scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
        plain[name] = kind(weights[name].shape, torch.float32, codes).dequantize(scale=scale, **more)
    stored = postprocess_state_dict(model.state_dict(), 448, None)
    return convert_hf_quant_config_format(config), stored, plain


def _native_mxfp8(weights):
    """No library writes MiniMax's form. It is compressed-tensors' under other names."""
    _, stored, plain = _everywhere("MXFP8")(weights)
    stored = {name.replace("weight_scale", "weight_scale_inv"): each for name, each in stored.items()}
    return {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": KEPT}, stored, plain


def _everywhere(preset, **changes):
    return lambda weights: _compressed(weights, (["Linear"], preset, changes))


_OVERRIDES = {r"-:.*0\.self_attn\.o_proj": {}, r"+:.*\.down_proj": {"group_size": 32}}
_WIDTHS = {"model.layers.0.self_attn.o_proj": {"bits": 16}, r".*\.down_proj": {"bits": 8, "group_size": 32}}
# In an order that is not the order of precedence.
_GROUPS = [
    (["Linear"], "W4A16", {}),
    (["re:.*self_attn.*"], "FP8_DYNAMIC", {}),
    (["re:.*down_proj", "re:.*o_proj"], "W4A16_ASYM", {"group_size": 64}),
    (["model.layers.0.mlp.down_proj"], "MXFP4A16", {}),
]
VARIANTS = {
    "awq": partial(_awq, group=64),
    "gptq": partial(_gptq, group_size=64, sym=True, desc_act=False),
    "gptq-asymmetric": partial(_gptq, group_size=128, sym=False, desc_act=False),
    "gptq-channel": partial(_gptq, group_size=-1, sym=False, desc_act=False),
    "gptq-desc_act": partial(_gptq, group_size=32, sym=False, desc_act=True),
    "gptq-v2": partial(_gptq, group_size=64, sym=False, desc_act=False, format="gptq_v2"),
    "gptq-v2-desc_act": partial(_gptq, group_size=64, sym=False, desc_act=True, format="gptq_v2"),
    "gptq-mixed": partial(_gptq, group_size=128, sym=True, desc_act=False, dynamic=_OVERRIDES),
    "gptq-8": partial(_gptq, bits=8, group_size=64, sym=False, desc_act=False),
    "gptq-8-desc_act": partial(_gptq, bits=8, group_size=32, sym=True, desc_act=True, format="gptq_v2"),
    "auto-round": partial(_auto_round, packing="auto_round", sym=False),
    "auto-round-awq": partial(_auto_round, packing="auto_round:auto_awq", sym=False),
    "auto-round-gptq": partial(_auto_round, packing="auto_round:auto_gptq", sym=True, special=_WIDTHS),
    "modelopt-nvfp4": partial(_modelopt, usual="NVFP4_DEFAULT"),
    "modelopt-mxfp8": partial(_modelopt, usual="MXFP8_DEFAULT"),
    "modelopt-int8": partial(_modelopt, usual="INT8_WEIGHT_ONLY"),
    "modelopt-fp8-channel": partial(_modelopt, usual="FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": partial(_modelopt, usual="FP8_2D_BLOCKWISE_WEIGHT_ONLY"),
    "modelopt-mixed": partial(_modelopt, usual="W4A16_NVFP4", special={"*self_attn": "FP8_DEFAULT"}),
    "mxfp8": _native_mxfp8,
    "ct-w8a8": _everywhere("W8A8"),
    "ct-int8": _everywhere("W8A16", group_size=64, strategy="group", symmetric=False),
    "ct-nvfp4": _everywhere("NVFP4"),
    "ct-mxfp8": _everywhere("MXFP8"),
    "ct-int4": _everywhere("W4A16", group_size=32),
    "ct-int4-asymmetric": _everywhere("W4A16_ASYM", group_size=64),
    "ct-int4-channel": _everywhere("W4A16_ASYM", group_size=None, strategy="channel"),
    "ct-int4-actorder": _everywhere("W4A16_ASYM", group_size=32, actorder="group"),
    "ct-int4-actorder-weight": _everywhere("W4A16", actorder="weight"),
    "ct-fp8-tensor": _everywhere("FP8"),
    "ct-fp8-channel": _everywhere("FP8_DYNAMIC"),
    "ct-fp8-block": _everywhere("FP8_BLOCK"),
    "ct-mxfp4": _everywhere("MXFP4A16"),
    "ct-mixed": lambda weights: _compressed(weights, *_GROUPS),
    "quark-mxfp4": partial(_quark, usual="mxfp4"),
    "quark-fp8-tensor": partial(_quark, usual="tensor"),
    "quark-fp8-channel": partial(_quark, usual="channel"),
    "quark-fp8-block": _quark_blocks,
    "quark-mixed": partial(_quark, usual="mxfp4", special={"*.[qkv]_proj": "channel", "*self_attn*": "tensor"}),
}


def _save(base, folder, tensors, **changes):
    shutil.copytree(base, folder)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", **changes)


def main():
    base = write_checkpoint(Path("base"), "Qwen3Moe", num_experts=3, num_experts_per_tok=2, **SIZES)
    tensors = load_file(base / "model.safetensors")
    modules = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}
    weights = {name: tensor.float() for name, tensor in modules.items() if name.endswith("_proj") or name in KEPT}
    _import_libraries()
    gc.freeze()  # Quark collects garbage after every step
    for variant, pack in VARIANTS.items():
        config, stored, plain = pack(weights)
        plain = {f"{name}.weight": weight.float() for name, weight in plain.items()}
        rest = {name: tensor for name, tensor in tensors.items() if name not in plain}
        _save(base, Path(variant, "packed"), rest | stored, quantization_config=config)
        _save(base, Path(variant, "plain"), rest | plain)


if __name__ == "__main__":
    main()
