"""Reads each decode loop's assembly: its instructions for each byte, and how well it can hide the latency of memory.

Nothing is run. A loop over the card's budget, compute units × 64 lanes × peak clock / peak bandwidth, is limited by
arithmetic, not by memory.
"""

import argparse
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from engine import plugin as api
from engine.cli.reporting.kernels import attention_specs
from engine.model.ops.batches import make_batch
from engine.platform.registry import Plugin, Registry

GIGAHERTZ = {"MI210": 1.7, "MI300X": 2.1, "MI355X": 2.4, "V620": 2.2, "RX7900XTX": 2.5, "R9700": 2.9}
FORMATS = {
    "16-bit": (api.WeightFormat("dense"), 2.0),
    "FP8": (api.WeightFormat("fp8", 128, 128, fp8_inputs=True), 1.0),
    "int4": (api.WeightFormat("int4", 32), 0.5),
    "MXFP4": (api.WeightFormat("mxfp4", 32, fp8_inputs=True), 0.5),
}
_META = torch.device("meta")
_INPUTS = 65536  # so long that the compiler keeps the loop
_SIMDS = 4  # of a CDNA compute unit, and of the pair of RDNA compute units that share their LDS
_WMMA_CYCLES = {"gfx11": 32, "gfx12": 16}  # WMMA takes the vector unit's time. MFMA has a unit of its own
_LOAD = re.compile(r"(?:global|buffer|flat)_load_(\w+)")
_WAIT = re.compile(r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt(_dscnt)? (\w+)")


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


def _attention(family: Plugin, card: api.Target, dtype: torch.dtype, stored: torch.dtype, latent_heads: int) -> Loop:
    """Grouped-query attention, or MLA if there are `latent_heads`."""
    latent = latent_heads > 0
    gqa, mla = attention_specs(dtype, stored, max(latent_heads, 1))
    spec = mla if latent else gqa
    cache = spec.cache
    scales = _empty(2) if cache.quantized else None
    given: tuple[object, ...]
    if latent:
        kv_b_proj = _empty(mla.heads * (mla.plain_size + mla.value_size), mla.latent_size, dtype=dtype)
        weights = api.LatentAttentionWeights(_empty(1, mla.rotary_size), _empty(mla.latent_size), kv_b_proj, scales)
        queries = _empty(1, mla.heads * (mla.plain_size + mla.rotary_size), dtype=dtype)
        given = queries, _empty(1, cache.size, dtype=dtype), weights
    else:
        given = _empty(1, gqa.width, dtype=dtype), api.PagedAttentionWeights(_empty(1, gqa.rotary_size), None, scales)
    (layout,) = family.ask("engine_kv_layout", target=card, spec=cache)
    (kernel,) = family.ask("engine_attention", target=card, spec=spec, layout=layout)
    name = f"Latent attention, {latent_heads} heads" if latent else "Attention"
    return Loop(
        f"{name}, {'FP8' if cache.quantized else '16-bit'} cache",
        ("decode", "decode_latent"),
        lambda: kernel(*given, layout.allocate(1, _META), make_batch([api.Span(0, 0, 1)], 16, _META)),
        lambda tile: tile["BLOCK_N"] * cache.size * (1 if latent else 2) * stored.itemsize,
    )


def _loops(family: Plugin, card: api.Target, served: api.Family) -> Iterator[Loop]:
    dtype = served.dtypes[0]
    for tokens in (1, 4, 16):
        yield from (_gemm(family, card, dtype, name, tokens) for name in FORMATS)
    for heads in (0, 16, 32):
        yield from (_attention(family, card, dtype, stored, heads) for stored in (dtype, served.fp8))


def longest_loop(assembly: str) -> list[str]:
    """The instructions from a label to the last branch back to it.

    The branch in which MLA rescales its softmax is left out, since most passes skip it.
    """
    lines = [line.strip() for line in assembly.splitlines() if re.match(r"\s+[a-z]|\.LBB", line)]
    labels = {line.partition(":")[0]: index for index, line in enumerate(lines) if line.startswith(".LBB")}
    branches = [(labels[line.split()[1]], end) for end, line in enumerate(lines) if re.match(r"s_c?branch", line)]
    start, end = max(branches, key=lambda span: span[1] - span[0])
    edges = [index for index in range(start, end + 1) if re.match(r"\.LBB|s_c?branch", lines[index])]
    body = []
    for block in (lines[first:last] for first, last in itertools.pairwise(edges)):
        text = " ".join(block)
        rescales = text.startswith("s_cbranch") and "v_exp_f32" in text and not re.search("v_(mfma|wmma|dot)", text)
        body += block[:1] if rescales else block
    return body


def load_width(line: str) -> int:
    """The bytes that an instruction loads from memory for each lane, or 0."""
    if not (found := _LOAD.match(line)):
        return 0
    if words := re.search(r"dword(?:x(\d))?", found[1]):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"(?:^|_)[bui](\d+)", found[1]):
        return int(bits[1]) // 8
    return 1 if "byte" in found[1] else 2


def _loads_left(line: str) -> int | None:
    """If the instruction waits for loads, how many of the latest may still be in flight."""
    if not (found := _WAIT.match(line)):
        return None
    if found[1]:
        return int(found[1])
    return int(found[3], 0) >> (8 if found[2] else 0)  # the low byte counts accesses to LDS


def follow_loads(body: list[str], passes: int = 12) -> tuple[int, float]:
    """The most bytes that a lane has in flight, and the dependent round trips to memory in one pass of the loop.

    Loads return in order. A load is one trip later than the latest that its wave has had to wait for.
    """
    in_flight: list[tuple[int, int]] = []  # each load's trip and bytes
    most = awaited = 0
    trips = []
    for _ in range(2 * passes):
        for line in body:
            if width := load_width(line):
                in_flight.append((awaited + 1, width))
                most = max(most, sum(size for _, size in in_flight))
            elif (left := _loads_left(line)) is not None:
                while len(in_flight) > left:
                    awaited = max(awaited, in_flight.pop(0)[0])
        trips.append(awaited)
    return most, (trips[-1] - trips[passes - 1]) / passes


def waves_a_simd(build: api.Build, card: api.Target) -> float:
    """As many whole programs as registers and LDS leave room for."""
    (by_registers,) = re.findall(r"; Occupancy: (\d+)", build.assembly)
    warps = dict(build.tile)["num_warps"]
    lds_bytes = card.lds_bytes * (1 if _is_cdna(card) else 2)
    programs = min(int(by_registers) * _SIMDS // warps, lds_bytes // max(build.lds_bytes, 1))
    return programs * warps / _SIMDS


def _is_cdna(card: api.Target) -> bool:
    return card.arch.startswith("gfx9")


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
    shapes = [found for name in body if (found := re.match(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)", name))]
    if not shapes or "SPLIT_K" not in tile:
        return 1
    multiplications = sum(math.prod(map(int, shape.groups())) for shape in shapes) * tile["num_warps"]
    return multiplications // (dots * tile["BLOCK_M"] * tile["BLOCK_N"] * tile["BLOCK_K"])


def _issue_slots(name: str, card: api.Target) -> int:
    if name.startswith("v_wmma"):
        return _WMMA_CYCLES[card.arch[:5]] // (2 if "fp8" in name else 1)
    return int(name.startswith("v_") and not name.startswith("v_mfma"))


def _count(build: api.Build, loop: Loop, card: api.Target) -> dict[str, Any]:
    tile = dict(build.tile)
    lanes = 64 if _is_cdna(card) else 32
    lines = longest_loop(build.assembly)
    body = [line.split()[0] for line in lines]
    passes = _passes(body, tile, loop.dots)
    bytes_a_lane = passes * loop.bytes_read(tile) / (tile["num_warps"] * lanes)
    waves = waves_a_simd(build, card)
    in_flight, trips = follow_loads(lines)
    return {
        "per_byte": round(sum(_issue_slots(name, card) for name in body) / bytes_a_lane, 1),
        "waves": waves,
        # A SIMD of each kind runs `waves` waves, and a compute unit has 256 lanes on CDNA and 64 on RDNA.
        "kib_in_flight": round(in_flight * waves * (256 if _is_cdna(card) else 64) / 1024),
        "round_trips": round(trips / passes, 1),
        "wide_load_share": 16 * sum(load_width(line) == 16 for line in lines) / bytes_a_lane,
        "registers": build.registers,
        "lds_bytes": build.lds_bytes,
        "scratch_bytes": build.scratch_bytes,
        "instructions": {name: body.count(name) for name in sorted(set(body))},
    }


def _table(columns: list[dict[str, Any]], cell: Callable[[dict[str, Any], float], str]) -> list[list[str]]:
    rows = [["Loop", *(column["card"] for column in columns)], ["---"] * (1 + len(columns))]
    for name in columns[0]["loops"]:
        rows.append([name, *(cell(column["loops"][name], column["budget"]) for column in columns)])
    return rows


def tables(columns: list[dict[str, Any]]) -> tuple[list[list[str]], list[list[str]]]:
    """The manual's two tables, as rows of cells."""
    counts = _table(
        columns, lambda loop, budget: ("**{}**" if loop["per_byte"] > budget else "{}").format(loop["per_byte"])
    )
    counts.insert(2, ["Budget", *(str(column["budget"]) for column in columns)])
    return counts, _table(columns, lambda loop, _: "{waves:g} / {kib_in_flight} / {round_trips:g}".format(**loop))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["cdna2", "cdna3", "cdna4", "rdna2", "rdna3", "rdna4"])
    parser.add_argument("--only", default="", metavar="PATTERN", help="Count just the loops whose name has it.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with each loop's instructions.")
    arguments = parser.parse_args()
    plugins = [Registry.load().plugins[name] for name in arguments.families]
    columns = [measure(plugin, plugin.family, arguments.only) for plugin in plugins if plugin.family]
    if arguments.json:
        print(json.dumps(columns))
        return
    titles = (
        "Vector instructions for each byte",
        "Waves a SIMD / KiB in flight on a compute unit / round trips a pass",
    )
    for title, rows in zip(titles, tables(columns), strict=True):
        print(f"{title}:\n", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")


if __name__ == "__main__":
    main()
