"""Counts the vector instructions for each byte that a decode loop reads, against what the card can issue meanwhile.

A loop over that budget is limited by arithmetic, not by memory. The counts come from assembly compiled for the card;
nothing is run. The budget is compute units × 64 lanes × peak clock / peak bandwidth.
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from engine import plugin as api
from engine.model.ops.batches import make_batch
from engine.platform.registry import Plugin, Registry

GIGAHERTZ = {"MI210": 1.7, "MI300X": 2.1, "MI355X": 2.4, "V620": 2.2}
FORMATS = {
    "16-bit": (api.WeightFormat("dense"), 2.0),
    "FP8": (api.WeightFormat("fp8", 128, 128, fp8_inputs=True), 1.0),
    "int4": (api.WeightFormat("int4", 32), 0.5),
    "MXFP4": (api.WeightFormat("mxfp4", 32, fp8_inputs=True), 0.5),
}
_META = torch.device("meta")
_INPUTS = 65536  # so long that the compiler keeps the loop


class Loop(NamedTuple):
    name: str
    kernels: tuple[str, ...]
    launch: Callable[[], object]
    bytes_read: Callable[[dict[str, int]], float]
    """By a program in one pass, given its tile."""
    dots: int = 1
    """How many dots it does on each tile."""


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def _gemm(family: Plugin, card: api.Target, dtype: torch.dtype, name: str, tokens: int) -> Loop:
    (form, size), dtypes = FORMATS[name], dict.fromkeys(("dtype", "input_dtype", "output_dtype"), dtype)
    spec = api.LinearSpec(in_features=_INPUTS, out_features=16384, weight_format=form, **dtypes)  # type: ignore[arg-type]
    (kernel,) = family.ask("engine_quantization", target=card, spec=spec)
    packed = kernel.pack(api.LinearWeights(api.Matrix.empty(form, (spec.out_features, _INPUTS), dtype, _META)))
    return Loop(
        f"{name} weights, {tokens} token{'s' * (tokens > 1)}",
        ("matvec", "matmul"),
        lambda: kernel(_empty(tokens, _INPUTS, dtype=dtype), packed, _empty(tokens, spec.out_features, dtype=dtype)),
        lambda tile: (tile["ROWS"] * tile["COLUMNS"] if "ROWS" in tile else tile["BLOCK_N"] * tile["BLOCK_K"]) * size,
        dots=2 if "group_sums_dot" in kernel.describe() else 1,
    )


def _attention(family: Plugin, card: api.Target, dtype: torch.dtype, stored: torch.dtype, *, latent: bool) -> Loop:
    cache = api.CacheSpec(vectors=1 if latent else 16, size=576 if latent else 128, page_size=16, dtype=stored)
    common: dict[str, Any] = {"scale": 0.1, "dtype": dtype, "cache": cache}
    scales, spec = _empty(2) if cache.quantized else None, api.Spec()
    given: tuple[object, ...]
    if latent:
        sizes = {"heads": 16, "latent_size": 512, "plain_size": 128, "rotary_size": 64, "value_size": 128, "offset": 0}
        spec = api.LatentAttentionSpec(interleaved=True, norm=api.Norm(1e-6), **{**common, **sizes})
        weights = api.LatentAttentionWeights(_empty(1, 64), _empty(512), _empty(4096, 512, dtype=dtype), scales)
        given = _empty(1, 3072, dtype=dtype), _empty(1, 576, dtype=dtype), weights
    else:
        spec = api.PagedAttentionSpec(heads=32, kv_heads=8, head_size=128, rotary_size=128, **common)
        given = _empty(1, spec.width, dtype=dtype), api.PagedAttentionWeights(_empty(1, 128), None, scales)
    (layout,) = family.ask("engine_kv_layout", target=card, spec=cache)
    (kernel,) = family.ask("engine_attention", target=card, spec=spec, layout=layout)
    return Loop(
        f"{'Latent attention, 16 heads' if latent else 'Attention'}, {'FP8' if cache.quantized else '16-bit'} cache",
        ("decode", "decode_latent"),
        lambda: kernel(*given, layout.allocate(1, _META), make_batch([api.Span(0, 0, 1)], 16, _META)),
        lambda tile: tile["BLOCK_N"] * (576 if latent else 256) * stored.itemsize,
    )


def _loops(family: Plugin, card: api.Target, served: api.Family) -> Iterator[Loop]:
    dtype = served.dtypes[0]
    for tokens in (1, 4, 16):
        yield from (_gemm(family, card, dtype, name, tokens) for name in FORMATS)
    for latent in (False, True):
        yield from (_attention(family, card, dtype, stored, latent=latent) for stored in (dtype, served.fp8))


def longest_loop(assembly: str) -> list[str]:
    """The instructions from a label to the last branch back to it."""
    lines = [line.strip() for line in assembly.splitlines() if re.match(r"\s+[a-z]|\.LBB", line)]
    labels = {line.partition(":")[0]: index for index, line in enumerate(lines) if line.startswith(".LBB")}
    branches = [(labels[line.split()[1]], end) for end, line in enumerate(lines) if re.match(r"s_c?branch", line)]
    start, end = max(branches, key=lambda span: span[1] - span[0])
    return [line.split()[0] for line in lines[start:end]]


def measure(family: Plugin, served: api.Family, only: str) -> dict[str, Any]:
    card = served.cards[0]
    results: dict[str, Any] = {}
    latest: dict[str, Any] = {}
    builds = family.toolchain.compile_only(card) if family.toolchain else []
    for loop in _loops(family, card, served):
        if re.search(only, loop.name):
            known = len(builds)
            loop.launch()
            # A launch that compiles nothing new uses the tile of the next fewer tokens.
            kind = loop.name.rpartition(",")[0]
            if build := next((build for build in builds[known:] if build.name in loop.kernels), None):
                latest[kind] = _count(build, loop, card)
            results[loop.name] = latest[kind]
    budget = card.compute_units * 64 * GIGAHERTZ[card.name] * 1e9 / card.bandwidth
    return {"card": card.name, "budget": round(budget, 1), "loops": results}


def _passes(body: list[str], tile: dict[str, int], dots: int) -> int:
    """How often the compiler has unrolled a GEMM's loop, which its matrix instructions tell."""
    shapes = [found for name in body if (found := re.match(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)", name))]
    if not shapes or "SPLIT_K" not in tile:
        return 1
    multiplications = sum(math.prod(map(int, shape.groups())) for shape in shapes) * tile["num_warps"]
    return multiplications // (dots * tile["BLOCK_M"] * tile["BLOCK_N"] * tile["BLOCK_K"])


def _count(build: api.Build, loop: Loop, card: api.Target) -> dict[str, Any]:
    tile = dict(build.tile)
    body, lanes = longest_loop(build.assembly), tile["num_warps"] * (64 if card.arch[3] == "9" else 32)
    vector = sum(name.startswith("v_") and not name.startswith("v_mfma") for name in body)
    wide = sum(bool(re.match(r"(global|buffer)_load.*x4", name)) for name in body)
    bytes_a_lane = _passes(body, tile, loop.dots) * loop.bytes_read(tile) / lanes
    return {
        "per_byte": round(vector / bytes_a_lane, 1),
        "wide_load_share": 16 * wide / bytes_a_lane,
        "registers": build.registers,
        "lds_bytes": build.lds_bytes,
        "scratch_bytes": build.scratch_bytes,
        "instructions": {name: body.count(name) for name in sorted(set(body))},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["cdna2", "cdna3", "cdna4", "rdna2"])
    parser.add_argument("--only", default="", metavar="PATTERN", help="Count just the loops whose name has it.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with each loop's instructions.")
    arguments = parser.parse_args()
    plugins = [Registry.load().plugins[name] for name in arguments.families]
    columns = [measure(plugin, plugin.family, arguments.only) for plugin in plugins if plugin.family]
    if arguments.json:
        print(json.dumps(columns))
        return
    rows = [["Loop", *(column["card"] for column in columns)], ["---"] * (1 + len(columns))]
    rows.append(["Budget", *(str(column["budget"]) for column in columns)])
    for name in columns[0]["loops"]:
        counts = [(column["loops"][name]["per_byte"], column["budget"]) for column in columns]
        rows.append([name, *(f"**{count}**" if count > budget else str(count) for count, budget in counts)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
