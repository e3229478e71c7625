"""Files from the Hugging Face hub, and what its refusals mean."""

import functools
import time
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from engine.utils.console import log
from engine.utils.errors import EngineError


@functools.cache
def why_unreachable(name: str, revision: str | None) -> Exception | None:
    """The error that keeps the hub out of reach, if any. Without this, its client retries 23 s for each file."""
    for pause in (0, 1):
        time.sleep(pause)
        try:
            url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled):
            return None  # `download` will meet the same, at once
        except Exception as error:  # the HTTP client's own
            cause = error
        else:
            return None
    log.warning("The hub cannot be reached. Looking for %s in its cache.", name)
    return cause


def download(name: str, file: str, revision: str | None, cache: str | None = None) -> Path | None:
    """The local path of a hub file, or None if the repository has no such file."""
    cut_off = why_unreachable(name, revision)
    try:
        where: dict[str, Any] = {"revision": revision, "cache_dir": cache, "local_files_only": bool(cut_off)}
        return Path(huggingface_hub.hf_hub_download(name, file, **where))
    except errors.EntryNotFoundError as error:
        # Offline, a file that was never cached looks like one that the repository lacks.
        if isinstance(error, errors.LocalEntryNotFoundError) and file == "config.json":
            raise EngineError(_explain(name, file, revision, cut_off or error.__cause__ or error)) from None
        return None
    except Exception as error:  # the HTTP client's own errors come through too
        raise EngineError(_explain(name, file, revision, error)) from None


def tensor_names(name: str, file: str, revision: str | None, cache: str | None) -> list[str]:
    """The names in a remote safetensors file's header. Empty if the file is cached, or the hub will not say."""
    if isinstance(huggingface_hub.try_to_load_from_cache(name, file, cache, revision), str):
        return []
    if why_unreachable(name, revision):
        return []
    try:
        return list(huggingface_hub.parse_safetensors_file_metadata(name, file, revision=revision).tensors)
    except Exception:  # a mirror may not serve ranges, and `download` explains any other failure
        return []


def _explain(name: str, file: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page on the hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}. Name one of its branches, tags or commits."
    if isinstance(error, errors.HFValidationError):
        return f"{name} is not a folder, nor a hub name, which looks like Qwen/Qwen3-8B. Check the spelling."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{name} is not a folder, and the hub has no such model that you may read. Check the spelling. "
            "A private model needs `hf auth login` or HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno:
        return f"Cannot store {file} of {name}: {error}. Make room, or point HF_HOME or --download-dir elsewhere."
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return (
        f"{name} is not a folder, and the hub did not supply its {file}: {cause}. "
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder."
    )
