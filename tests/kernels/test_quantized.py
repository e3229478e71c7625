"""GEMMs in each weight format, against the reference's dequantized weights in fp64."""

import dataclasses
import math

import msgspec
import pytest
import torch
import triton
import triton.language as tl

from engine.model.ops import common
from engine.model.ops.common import random_matrix
from engine.model.ops.linear import LinearOp, linear_weights
from engine.model.reference.weights import dequantize
from engine.plugin import LinearSpec, LinearWeights, Matrix, Norm, Random, WeightFormat
from engine.spec.examples import require_close
from engine_kernels import TritonPlugin, launch, triton_casts, triton_packed
from engine_kernels.triton_casts import narrow_fp8, widen_fp8_by_bits
from support.matrix import in_ci
from support.plugins import DEVICE, FORMATS, HALVES, KERNEL_FAMILIES, ON_GPU, family, target_for

FLAVOURS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


@dataclasses.dataclass(frozen=True)
class Flavour:
    fnuz: bool


@triton.jit
def _convert(source, out, WIDEN: tl.constexpr, FLAVOUR: tl.constexpr, SIZE: tl.constexpr):
    values = tl.load(source + tl.arange(0, SIZE))
    tl.store(
        out + tl.arange(0, SIZE),
        widen_fp8_by_bits(values, WIDEN, FLAVOUR.fnuz) if WIDEN is not None else narrow_fp8(values, FLAVOUR),
    )


@pytest.mark.parametrize("fp8", FLAVOURS)
def test_fp8_conversions_equal_pytorchs(fp8):
    flavour, codes = Flavour(fp8 == torch.float8_e4m3fnuz), torch.arange(256, dtype=torch.uint8)
    exact, wide = codes.view(fp8).float(), torch.empty(256, device=DEVICE)
    for dtype in (tl.float16, tl.bfloat16, tl.float32):
        launch(_convert, (1,), codes.to(DEVICE), wide, WIDEN=dtype, FLAVOUR=flavour, SIZE=256)
        assert torch.equal(wide.cpu()[~exact.isnan()], exact[~exact.isnan()])

    ordered = exact.nan_to_num().sort().values
    ties = (ordered + ordered.roll(1)) / 2
    values, narrow = (
        torch.cat([ordered * 1.5, ties, ties * 1.0001, ties * 0.9999]),
        torch.empty(1024, dtype=torch.uint8, device=DEVICE),
    )
    launch(_convert, (1,), values.to(DEVICE), narrow, WIDEN=None, FLAVOUR=flavour, SIZE=1024)
    largest = torch.finfo(fp8).max
    assert torch.equal(narrow.cpu().view(fp8).float(), values.clamp(-largest, largest).to(fp8).float())


@triton.jit
def _widen_pairs(words, out, WIDEN: tl.constexpr, FNUZ: tl.constexpr):
    values = WIDEN(tl.load(words + tl.arange(0, 64)[None, :]), FNUZ)
    tl.store(out + tl.arange(0, 256)[None, :], triton_casts.swap_middle_columns(values))


@pytest.mark.parametrize("fp8", FLAVOURS)
@pytest.mark.parametrize("module", [triton_casts] if ON_GPU else [triton_casts, triton_packed])
def test_fp8_widened_in_pairs_equals_pytorchs(module, fp8):
    codes, wide = (torch.arange(256) * 77).to(torch.uint8), torch.empty(256, device=DEVICE)
    fnuz, exact = fp8 == torch.float8_e4m3fnuz, codes.view(fp8).float()
    launch(_widen_pairs, (1,), codes.view(torch.int32).to(DEVICE), wide, WIDEN=module.widen_fp8_pairs, FNUZ=fnuz)
    assert torch.equal(wide.cpu()[~exact.isnan()], exact[~exact.isnan()])


def compare(kernel, tokens):
    LinearOp().compare(kernel, tokens, (), DEVICE)


def make(plugin, form, inputs, outputs, dtype, **features):
    spec = LinearSpec(
        in_features=inputs,
        out_features=outputs,
        dtype=dtype,
        input_dtype=dtype,
        output_dtype=dtype,
        weight_format=form,
        **features,
    )
    return plugin.engine_quantization(target_for("hopper") if ON_GPU else plugin.family.cards[0], spec)


def test_all_256_bytes_keep_their_value_in_fnuz():
    codes = torch.arange(256, dtype=torch.uint8).view(1, 256).view(torch.float8_e4m3fn)
    exact = 3 * codes.float()
    packed = make(family("cdna3"), WeightFormat("fp8"), 256, 1, torch.float16).pack(
        LinearWeights(Matrix(codes, torch.tensor([[3.0]])))
    )
    values, scales, _ = packed.matrix
    converted = values.view(torch.float8_e4m3fnuz).float() * scales
    assert values.element_size() == 1
    assert not converted.isnan().any()
    assert torch.equal(converted[~exact.isnan()], exact[~exact.isnan()])


def test_rdna2s_table_gives_each_mxfp4_weight_exactly():
    form, exponents = WeightFormat("mxfp4", 32), torch.arange(-15, 14)
    codes = torch.randint(256, (len(exponents), 32), dtype=torch.uint8, device=DEVICE)
    matrix = Matrix(codes, (127 + torch.stack([exponents, exponents.flip(0)], 1)).to(DEVICE, torch.uint8))
    exact, kernel = dequantize(matrix, form, torch.float16), make(family("rdna2"), form, 64, len(codes), torch.float16)
    assert ON_GPU or "mxfp4_dot" in kernel.describe()
    out = exact.new_empty(exact.T.shape)
    kernel(torch.eye(64).to(exact), kernel.pack(LinearWeights(matrix)), out)
    assert torch.equal(out, exact.T)


def check(kernel, tokens, fp8=torch.float8_e4m3fn):
    spec, random = kernel.spec, Random(DEVICE)
    matrix = random_matrix(random, spec.weight_format, spec.weight_rows, spec.in_features, dtype=spec.dtype)
    x = random(tokens, spec.in_features, dtype=spec.dtype)
    seen = x.double()
    rounds = kernel.rounds_inputs and tokens > 1 and kernel._path(tokens).packing.fp8_inputs
    if rounds:
        groups = x.float().view(tokens, -1, 128)
        scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(fp8).max
        seen = ((groups * (1 / scales)).to(fp8).double() * scales).flatten(1)
    exact, out = seen @ dequantize(matrix, spec.weight_format, torch.float64).T, x.new_empty(tokens, spec.out_features)
    kernel(x, kernel.pack(LinearWeights(matrix)), out)
    # Where a value lies half-way between two FP8 numbers, the last bit of its scale decides.
    allowed = 0.015 if rounds else 1.5 * torch.finfo(spec.dtype).eps
    assert (out - exact).abs().max() <= allowed * exact.abs().max()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_every_format_on_every_family(name, form, dtype):
    for inputs, tokens in ((352, 1), (352, 3), (1024, 3), (256, 70)):
        check(make(family(name), FORMATS[form], inputs, 136, dtype), tokens, family(name).family.fp8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", in_ci(FORMATS, "block fp8", "int4 with zero points", "mxfp4", "nvfp4"))
def test_with_norm_gate_and_bias(form, dtype):
    kernel = make(family("hopper"), FORMATS[form], 256, 72, dtype, norm=Norm(1e-5), gated=True, bias=True)
    for tokens in kernel.variants:
        compare(kernel, tokens)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", in_ci(["rdna2", "hopper"], "rdna2"))
def test_rows_so_long_that_each_thread_loads_its_own_inputs(name, form):
    kernel = make(family(name), FORMATS[form], 1920, 6, torch.float16, norm=Norm(1e-5), gated=True)
    compare(kernel, 1)


@pytest.mark.parametrize("inputs", [512, 1536])
@pytest.mark.parametrize("form", ["block fp8", "channel fp8", "int4 with zero points"])
@pytest.mark.parametrize("name", in_ci(["cdna2", "cdna3"], "cdna3"))
def test_each_slice_of_a_row_finds_its_scales(name, form, inputs):
    check(make(family(name), FORMATS[form], inputs, 136, torch.float16), 4, family(name).family.fp8)


@pytest.mark.parametrize(
    ("kind", "group", "inputs"), [("int4", 8, 24), ("fp8", 2, 22), ("mxfp4", 16, 48), ("fp8", 32, 160)]
)
def test_the_small_groups_that_shards_leave(kind, group, inputs):
    for tokens in (1, 3):
        check(make(family("hopper"), WeightFormat(kind, group, fp8_inputs=True), inputs, 21, torch.float16), tokens)


def changed(name, **changes):
    plugin = family(name)
    return TritonPlugin(plugin.family, dataclasses.replace(plugin.tiles, **changes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("group", "zero_points"), [(32, False), (128, False), (128, True), (0, True)])
@pytest.mark.parametrize("name", ["cdna3", "rdna2", "hopper"])
def test_a_familys_own_int4_dot(name, group, zero_points, dtype):
    kernel = make(family(name), WeightFormat("int4", group, zero_points=zero_points), 512, 40, dtype)
    assert "dequantize_dot" not in kernel.describe()
    for tokens in (1, 9):
        check(kernel, tokens)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", in_ci(["cdna2", "hopper"], "cdna2"))
def test_large_batches_dequantize_for_the_vendors_gemm(name, form):
    kernel = make(changed(name, dequantize_from=5), FORMATS[form], 352, 37, torch.float16)
    assert kernel.variants[-1] == 5
    assert kernel.workspace_bytes >= 2 * 352 * 37
    check(kernel, 5)


@pytest.mark.parametrize("form", ["block FP8", "channel FP8"])
@pytest.mark.parametrize(
    ("outputs", "features", "in_halves"),
    [
        (256, {"residual": True}, True),
        (136, {"bias": True, "residual": True}, True),
        (192, {"gated": True, "bias": True, "norm": common.NORM}, True),
        (136, {"gated": True}, False),
    ],
)
def test_fp8_tiles_in_halves(form, outputs, features, in_halves):
    kernel = make(family("hopper"), common.FORMATS[form], 384, outputs, torch.float16, **features)
    path = kernel._path(70)
    assert (path.in_halves, path.tile.warps) == (in_halves, 4 if in_halves else 8)
    compare(kernel, 70)
    compare(kernel, 150)


def test_tuning_does_not_try_halves_where_they_change_nothing():
    kernel = make(family("cdna3"), common.FORMATS["int4"], 256, 192, torch.bfloat16)
    choices = [choice for tunable in kernel.tunables() for choice in tunable.choices]
    assert any("halves=0" in choice for choice in choices)
    assert not any("halves=1" in choice for choice in choices)


def test_scales_for_each_row_and_group_do_not_run_in_halves():
    kernel = make(family("hopper"), WeightFormat("fp8", 128, fp8_inputs=True), 256, 128, torch.float16)
    assert not kernel._path(70).in_halves
    compare(kernel, 70)


@pytest.mark.parametrize("name", ["cdna4", "rdna4", *([] if ON_GPU else ["cdna3"])])  # Hopper has no FNUZ
def test_tuning_may_turn_on_halves_for_any_fp8_family(name):
    kernel = make(family(name), common.FORMATS["block FP8"], 256, 192, torch.bfloat16, gated=True)
    largest = kernel.tunables()[-1]
    tuned = kernel.with_tuning({largest.name: next(choice for choice in largest.choices if "halves=1" in choice)})
    assert tuned._path(150).in_halves
    compare(tuned, 150)


@pytest.mark.parametrize("name", ["cdna3", "cdna4"])
def test_small_fp8_weights_take_few_tokens_as_they_are(name):
    def rounds(tokens, outputs, **features):
        kernel = make(family(name), common.FORMATS["block FP8"], 7168, outputs, torch.bfloat16, **features)
        return kernel._path(tokens).packing.fp8_inputs

    assert [rounds(tokens, 1024) for tokens in (2, 16, 17)] == [False, False, True]
    assert rounds(16, 1024, norm=common.NORM)  # K is split, so no program could apply it
    assert rounds(16, 4608)


@pytest.mark.parametrize("tokens", [3, 16])
@pytest.mark.parametrize("form", in_ci(["dense", "block FP8", "int4"], "block FP8"))
def test_a_small_gemm_applies_its_norm(form, tokens):
    weights = common.FORMATS.get(form, WeightFormat("dense"))
    plugin = changed("cdna3", raw_input_weights=2**20)
    kernel = make(plugin, weights, 512, 128, torch.bfloat16, norm=common.NORM, gated=True)
    assert kernel._path(tokens).raw_input
    expected = LinearOp().example(LinearOp().reference(kernel.spec, None), tokens, Random(DEVICE))()
    require_close("result", LinearOp().example(kernel, tokens, Random(DEVICE))(), expected, torch.bfloat16)


def test_a_short_rest_of_a_batch_takes_a_smaller_tile():
    plugin, card = family("hopper"), msgspec.structs.replace(target_for("hopper"), compute_units=1)
    spec = make(plugin, FORMATS["int4"], 64, 192, torch.float16, norm=common.NORM, residual=True).spec
    kernel = plugin.engine_quantization(card, spec)
    assert [kernel._short_rest(tokens) for tokens in (100, 128, 131, 192, 193)] == [0, 0, 3, 64, 0]
    compare(kernel, 131)


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("norm", [None, common.NORM])
@pytest.mark.parametrize("form", [WeightFormat("dense"), common.FORMATS["block FP8"]], ids=["dense", "FP8"])
def test_an_input_that_is_some_columns_of_another(form, norm, tokens):
    kernel, random = make(family("cdna3"), form, 512, 16, torch.bfloat16, norm=norm), Random(DEVICE)
    packed = kernel.pack(linear_weights(kernel.spec, random))
    x = random(tokens, 560, dtype=torch.bfloat16)[:, :512]
    got, expected = x.new_empty(2, tokens, 16)
    kernel(x, packed, got)
    kernel(x.contiguous(), packed, expected)
    assert torch.equal(got, expected)


def test_a_stored_choice_for_matmul_applies_to_the_int4_tile():
    kernel = make(family("cdna3"), FORMATS["int4"], 256, 64, torch.float16)
    tuned = kernel.with_tuning({"matmul.0": "warps=2 stages=2 tokens=16 rows=32 depth=64 programs_per_unit=2"})
    assert "tokens=16, rows=32, depth=64" in tuned.describe()


def first_launch(monkeypatch, kernel, tokens):
    """The grid and the constants of a linear layer's GEMM."""
    spec, meta, calls = kernel.spec, torch.device("meta"), []
    monkeypatch.setattr("engine_kernels.gemm.operand.launch", lambda *_, **__: None)
    monkeypatch.setattr("engine_kernels.gemm.kernel.launch", lambda _, grid, *__, **named: calls.append((grid, named)))
    weights = LinearWeights(Matrix.empty(spec.weight_format, (spec.out_features, spec.in_features), spec.dtype, meta))
    x, out = (
        torch.empty(tokens, width, dtype=spec.dtype, device=meta) for width in (spec.in_features, spec.out_features)
    )
    kernel(x, kernel.pack(weights), out)
    return calls[0]


@pytest.mark.skipif(ON_GPU, reason="the grids are for MI300X")
@pytest.mark.parametrize(
    ("inputs", "outputs", "rows", "programs"), [(7168, 2112, 32, 528), (1536, 3072, 16, 192), (2048, 7168, 16, 448)]
)
def test_r1s_layers_get_narrower_tiles_to_fill_mi300x(monkeypatch, inputs, outputs, rows, programs):
    kernel = make(family("cdna3"), FORMATS["block fp8"], inputs, outputs, torch.bfloat16)
    grid, constants = first_launch(monkeypatch, kernel, 16)
    assert (constants["BLOCK_N"], math.prod(grid)) == (rows, programs)
    assert math.prod(first_launch(monkeypatch, kernel, 4)[0]) >= 304

    # A table from before tiles could narrow keeps the tile that it timed.
    stored = {"fp8_matmul.0": "warps=4 stages=2 tokens=16 rows=64 depth=128 programs_per_unit=2"}
    assert first_launch(monkeypatch, kernel.with_tuning(stored), 16)[1]["BLOCK_N"] == 64


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4", "channel fp8", "block fp8"])
def test_a_gemm_that_fills_the_card_repeats_exactly(form):
    """A race shows once in hundreds of launches, and only when programs share a compute unit."""
    kernel, random = make(family("hopper"), FORMATS[form], 4096, 24576, torch.bfloat16), Random(DEVICE)
    packed = kernel.pack(LinearWeights(random_matrix(random, FORMATS[form], 24576, 4096, dtype=torch.bfloat16)))
    for tokens in (1, 3, 8, 24, 56, 300):
        x = random(tokens, 4096, dtype=torch.bfloat16)
        first, again = x.new_empty(2, tokens, 24576)
        kernel(x, packed, first)
        differs = torch.zeros((), dtype=torch.bool, device=DEVICE)
        for _ in range(1000):
            kernel(x, packed, again)
            differs |= (again != first).any()
        assert not differs, tokens


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("name", ["cdna3", "hopper"])
def test_mxfp4_rows_whose_scales_are_padded(name, tokens):
    """As gpt-oss's are: 15 groups become 16, and the last step is only partly inside the row."""
    sizes = {"in_features": 480, "out_features": 24, "weight_format": FORMATS["mxfp4"]}
    spec = LinearSpec(**sizes, dtype=torch.bfloat16, input_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    LinearOp().compare(family(name).engine_quantization(target_for(name), spec), tokens, (), DEVICE)
