"""The bundled families, and made-up third-party plugins."""

import importlib
import os
import textwrap

import pytest
import torch

from engine.platform.machine import detect
from engine.platform.registry import Registry
from engine.plugin import WeightFormat

AMD = ["cdna2", "cdna3", "cdna4", "rdna2", "rdna3", "rdna4"]
FAMILIES = [*AMD, "hopper"]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SLOW_ON_CPU = [] if ON_GPU else [pytest.mark.matrix]
# Left to the wider sweep on a CPU: Hopper's int4 dot has tests of its own, and rdna3 and rdna4 use shared functions.
KERNEL_FAMILIES = [
    pytest.param(name, marks=SLOW_ON_CPU) if name in ("rdna3", "rdna4", "hopper") else name for name in FAMILIES
]
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=SLOW_ON_CPU)]  # the kit interprets bf16 as well
FORMATS = {
    "block fp8": WeightFormat("fp8", 128, 128, fp8_inputs=True),
    "channel fp8": WeightFormat("fp8"),
    "int4": WeightFormat("int4", 32),
    "int4 with zero points": WeightFormat("int4", 96, zero_points=True),
    "scattered int4": WeightFormat("int4", 64, zero_points=True, scattered=True),
    "mxfp4": WeightFormat("mxfp4", 32),
    "nvfp4": WeightFormat("nvfp4", 16),
    "mxfp8": WeightFormat("mxfp8", 32),
    "channel int8": WeightFormat("int8"),
    "int8 with zero points": WeightFormat("int8", 64, zero_points=True),
}
Registry.load()  # for the kinds of weight that the bundled methods bring


def family(name):
    return importlib.import_module(f"engine_{name}").plugin


def target_for(name):
    """The GPU that is here, or else the family's first card."""
    return detect().gpus[0] if ON_GPU else family(name).family.cards[0]


def install(folder, name, source):
    """Lays a one-module plugin out as pip would, and returns the environment that finds it."""
    (folder / f"plugin_{name}.py").write_text(textwrap.dedent(source))
    info = folder / f"plugin_{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[engine]\n{name} = plugin_{name}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def gated_product(misdeed):
    """The source of a plugin whose gated product outranks every other, and does this after its work."""
    return f"""
        import os
        import torch
        from engine.plugin import LinearKernel, hookimpl

        api_version = 1

        class Product(LinearKernel):
            name, priority = "product", 500

            def __call__(self, x, packed, out):
                x = torch.nn.functional.rms_norm(x.float(), x.shape[1:], packed.norm, self.spec.norm.epsilon)
                gates, ups = (x.to(out.dtype) @ packed.matrix.values.T).chunk(2, dim=1)
                out.copy_(torch.nn.functional.silu(gates) * ups)
                {misdeed}

        @hookimpl
        def engine_quantization(target, spec):
            return Product(spec) if spec.gated else None
    """
