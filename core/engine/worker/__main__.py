"""A worker process: one rank, which owns one device."""

import contextlib
import logging
import sys
import time
import traceback

from engine.config.parallel import ranks_in_step
from engine.platform.blame import plugin_at_fault
from engine.platform.environment import set_rocm_defaults
from engine.utils.console import log
from engine.utils.errors import EngineError
from engine.utils.process import Channel, connect_to_parent, quieten_collector
from engine.worker.channel import WorkerChannel
from engine.worker.messages import Failed, Start, ToWorker


def _work(frontend: Channel, channel: WorkerChannel, start: Start) -> None:
    if start.options.device != "cpu":
        set_rocm_defaults(collectives=ranks_in_step(start.options) > 1)
    # Imported once the heartbeats have begun: this takes seconds.
    import torch

    from engine.worker import capture, loop, startup

    try:
        with torch.inference_mode():
            rank = startup.start(start.options, start.rank_info, channel)
            if start.capture_failure:
                capture.remember_failure(rank.runner.plan, start.options, start.capture_failure)
            quieten_collector()
            channel.send(rank.ready)
            if rank.process_group.leader:
                loop.follow(rank.process_group.leader, channel, rank)
            loop.Leader(frontend, channel, rank).run()
    except torch.OutOfMemoryError:
        fixes = "Lower --gpu-memory-utilization or --max-num-batched-tokens, or stop other programs on it."
        raise EngineError(f"The GPU ran out of memory. {fixes}") from None


def main() -> None:
    frontend = connect_to_parent(ToWorker)
    with contextlib.suppress(EOFError, OSError):
        start: Start = frontend.receive()
        if start.rank_info.rank:
            log.setLevel(logging.WARNING)
        channel = WorkerChannel(frontend, start)
        try:
            _work(frontend, channel, start)
        except EngineError as error:
            channel.send(Failed(str(error)))
        except Exception as error:
            plugin = plugin_at_fault(error)
            heading = f"An error in plugin {plugin}:\n" if plugin else ""
            channel.send(Failed(heading + traceback.format_exc().strip(), expected=False))
        # Leaving now would break the other ranks' collectives, and bury this error under theirs.
        time.sleep(60)
    sys.exit(1)


main()
