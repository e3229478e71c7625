"""The variables that ROCm needs. Its runtime reads them once, so this module imports no torch."""

import os
from pathlib import Path

from engine.utils.console import log

_DRIVER = Path("/dev/kfd")
# By default HIP pins any pageable source above 1 MiB for a copy, and the driver then suspends the GPU's queues
# whenever the kernel touches those pages. This is more than any copy, so HIP uses its own staging buffer.
_ALWAYS = {"GPU_PINNED_MIN_XFER_SIZE": "4194304"}
# RCCL asks for this with gfx942 firmware below 177, gfx950 firmware below 24, or firmware that it cannot read.
_FOR_COLLECTIVES = {"HSA_NO_SCRATCH_RECLAIM": "1"}


def set_rocm_defaults(*, collectives: bool) -> None:
    """On a host with AMD GPUs, sets and logs those variables that the user has not. Call it before importing torch."""
    if not _DRIVER.exists():
        return
    wanted = _ALWAYS | (_FOR_COLLECTIVES if collectives else {})
    if added := {name: value for name, value in wanted.items() if name not in os.environ}:
        os.environ.update(added)
        log.info("Set for ROCm: %s", " ".join(f"{name}={value}" for name, value in added.items()))
