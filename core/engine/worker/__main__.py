"""The worker process, which owns the device."""

import contextlib
import gc

from engine.errors import EngineError
from engine.process import connect_to_parent
from engine.worker.messages import Capturing, Failed, ToWorker


def main() -> None:
    channel = connect_to_parent(ToWorker)
    # Imported once the parent is being watched: this takes seconds.
    import torch

    from engine.worker.loop import serve
    from engine.worker.startup import start

    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError), torch.inference_mode():
        try:
            scheduler, runner, ready = start(channel.receive().options, lambda: channel.send(Capturing()))
            gc.freeze()  # or a full collection would stall a step for as long as fifty of them take
            channel.send(ready)
            serve(channel, scheduler, runner)
        except EngineError as error:
            channel.send(Failed(str(error)))
        except torch.OutOfMemoryError:
            fixes = "Lower --gpu-memory-utilization or --max-num-batched-tokens, or stop other programs on it."
            channel.send(Failed(f"The GPU ran out of memory. {fixes}"))


main()
