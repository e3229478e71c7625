"""Triton's cache of compiled kernels, where it cannot be written, as in a read-only container."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path


def ensure_writable(folder: Path) -> str | None:
    """Triton would fail at the first kernel that it lacks. A stand-in links to what is there, and takes the rest."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        reason = error.strerror
    stand_in = Path(tempfile.mkdtemp(prefix="engine-kernels-"))
    atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
    with contextlib.suppress(OSError):
        for file in folder.glob("*/*"):
            if file.name.startswith("__grp__") or file.suffix == ".so":  # a group names its other files in full
                (stand_in / file.parent.name).mkdir(exist_ok=True)
                (stand_in / file.parent.name / file.name).symlink_to(file.resolve())
    os.environ["TRITON_CACHE_DIR"] = str(stand_in)
    return (
        f"Triton's cache, {folder}, cannot be written ({reason}), so what it lacks is compiled at every start. "
        "Set TRITON_CACHE_DIR to a writable folder."
    )
