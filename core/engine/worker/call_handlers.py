"""Runs a call on one rank, in two phases, so that either all ranks of a replica carry it out or none does."""

from functools import partial, singledispatch

from engine.utils.errors import EngineError
from engine.worker.calls import Call, Done, LoadAdapter, ReloadWeights, ResetPrefixCache, Sleep, UnloadAdapters, WakeUp
from engine.worker.channel import WorkerChannel
from engine.worker.residency import Commit
from engine.worker.startup import Rank


def run_call(call: Call, rank: Rank, channel: WorkerChannel) -> Done:
    commit = error = None
    try:
        commit = prepare(call, rank, channel)
    except EngineError as refusal:
        error = str(refusal)
    error = next(filter(None, channel.all_gather_object(error)), None)
    if commit and not error:
        commit()
        channel.all_gather_object(None)
    return Done(call.id, error)


@singledispatch
def prepare(call: Call, rank: Rank, channel: WorkerChannel) -> Commit:
    """Does whatever may fail, and changes nothing. An error in the function that it returns ends the engine.

    Every rank has a scheduler, and only the leader's is in use.
    """
    raise NotImplementedError(type(call).__name__)


@prepare.register
def _(call: ResetPrefixCache, rank: Rank, channel: WorkerChannel) -> Commit:
    return rank.scheduler.reset_prefix_cache


@prepare.register
def _(call: LoadAdapter, rank: Rank, channel: WorkerChannel) -> Commit:
    return partial(rank.runner.adapters.load, call.key, call.data)


@prepare.register
def _(call: UnloadAdapters, rank: Rank, channel: WorkerChannel) -> Commit:
    return partial(rank.runner.adapters.unload, call.keys)


@prepare.register
def _(call: Sleep, rank: Rank, channel: WorkerChannel) -> Commit:
    return _and_reset_prefix_cache(rank.residency.sleep(call.level), rank)


@prepare.register
def _(call: WakeUp, rank: Rank, channel: WorkerChannel) -> Commit:
    return rank.residency.wake_up(call.parts)


@prepare.register
def _(call: ReloadWeights, rank: Rank, channel: WorkerChannel) -> Commit:
    return _and_reset_prefix_cache(rank.residency.reload_weights(call.folder), rank)


def _and_reset_prefix_cache(change: Commit, rank: Rank) -> Commit:
    def commit() -> None:
        change()
        rank.scheduler.reset_prefix_cache()

    return commit
