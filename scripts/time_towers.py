"""Times each vision tower at its published size against transformers, on one GPU and with random weights.

Both start from a resized picture on the device. Exits with 1 if one of ours is slower.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from engine.platform.machine import detect
from engine.platform.placement import Placement, place, ready_toolchain

sys.path.append(str(Path(__file__).parents[1] / "tests"))
towers: Any = importlib.import_module("support.towers")

_WARM_UPS = 2


def _milliseconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(_WARM_UPS + repeats):
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[_WARM_UPS:])


def _compare(name: str, placement: Placement, dtype: torch.dtype, arguments: argparse.Namespace) -> bool:
    """Prints a tower's row, and returns whether ours is at least as fast."""
    if name in towers.PUBLISHED:
        config, settings = towers.PUBLISHED[name]
    else:
        config, settings = towers.MODELS[name]["config"], towers.MODELS[name]["settings"]
    device, plugin = placement.device, placement.family.name if placement.family else None
    exact, ours = towers.side_by_side(config, settings, dtype, device, plugin=plugin, target=placement.target)
    model = towers.rounded(exact, dtype)
    image = towers.picture(*arguments.size)
    inputs = towers.transformers_inputs(config, settings, [image])[0]
    expected = towers.transformers_features(exact, inputs)
    inputs = towers.on_device(model, inputs)
    pixels, grid = ours.processor(image)
    pixels = torch.from_numpy(pixels).to(device)
    calls = (partial(ours.tower, pixels, grid), partial(towers.transformers_features, model, inputs))
    own, theirs = (_milliseconds(call, device, arguments.repeats) for call in calls)
    errors = [f"{(call().float() - expected).abs().mean():.2g}" for call in calls]
    patches = ours.processor.num_patches(grid)
    print(
        f"| {name} | {patches:,} | {own:.4g} | {theirs:.4g} | {theirs / own:.2f} | {' | '.join(errors)} |", flush=True
    )
    return own <= theirs


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"Out of {', '.join(towers.PUBLISHED)}, which is the default; or the tests' {', '.join(towers.MODELS)}."
    parser.add_argument("towers", nargs="*", default=list(towers.PUBLISHED), help=names)
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 1024], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--plugin", help="A family whose kernels to use. Default: the GPU's own.")
    arguments = parser.parse_args()
    if unknown := set(arguments.towers) - {*towers.PUBLISHED, *towers.MODELS}:
        parser.error(f"there is no tower named {unknown.pop()}")
    placement = place(detect(), towers.registry(), plugin=arguments.plugin)
    ready_toolchain(placement)
    family = placement.family.family if placement.family else None
    dtype = family.dtypes[0] if family else torch.float32
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    print(f"{placement.target.name}, {dtype}. An error is the mean distance from transformers in fp32.\n")
    print("| Tower | Patches | Ours, ms | transformers, ms | Speed-up | Our error | transformers' error |")
    print("|---|---|---|---|---|---|---|")
    as_fast = [_compare(name, placement, dtype, arguments) for name in arguments.towers]
    sys.exit(not all(as_fast))


if __name__ == "__main__":
    main()
