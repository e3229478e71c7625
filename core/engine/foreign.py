"""vLLM's options that the engine does not have."""

from typing import Any

from engine.console import log

SWITCHES = {
    "trust_remote_code": "no code from a checkpoint is ever run",
    "enable_chunked_prefill": "long prompts are always read in chunks",
}
VALUED = {
    "mm_encoder_tp_mode": "only text is served",
    "attention_backend": "each kernel is picked for the card and the shape",
    "swap_space": "a preempted request is computed again, not swapped",
}


def without_foreign(values: dict[str, Any]) -> dict[str, Any]:
    reasons = SWITCHES | VALUED
    for name in values:
        if name in reasons:
            log.info("--%s has no effect: %s.", name.replace("_", "-"), reasons[name])
    return {name: value for name, value in values.items() if name not in reasons}
