"""The peer-to-peer all-reduce between processes: interpreted, or over IPC if there is a GPU."""

import multiprocessing
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from engine import EngineError
from engine.layers import Parallel
from engine.model.reference.reduce import Reduce as Reference
from engine.plugin import Norm, ReduceSpec, ReduceWeights
from engine.worker.distributed.collectives import Collectives, stay_on_loopback
from engine_kernels.reduce.peer import Inbox, PeerAllReduce
from support import oracle
from support.checkpoints import random_prompts
from support.matrix import in_ci
from support.peers import LocalConnection, LocalReduce
from support.plugins import DEVICE, ON_GPU, install
from support.servers import serve

HIDDEN = 72


def spec_for(ranks, dtype=torch.float16, hidden_size=HIDDEN, norm=Norm(1e-6)):  # noqa: B008
    wide = torch.float32 if dtype == torch.float16 else dtype
    return ReduceSpec(hidden_size=hidden_size, ranks=ranks, dtype=dtype, residual_dtype=wide, norm=norm)


def _as_rank(body, rank, ranks, folder, arguments):
    stay_on_loopback()
    store = dist.FileStore(str(folder / "store"), ranks)
    collectives = Collectives("gloo", store, rank=rank, tensor_size=ranks, stages=1)
    result = body(Parallel(rank, ranks, collectives=collectives, custom_all_reduce=True), *arguments)
    torch.save(result, folder / f"{rank}.pt")
    dist.barrier()


def on_ranks(ranks, folder, body, *arguments):
    """What `body` returns on each rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "engine.layers"])
    processes = [context.Process(target=_as_rank, args=(body, r, ranks, folder, arguments)) for r in range(ranks)]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 300
        while any(each.is_alive() for each in processes) and time.monotonic() < deadline:
            assert not any(each.exitcode for each in processes)
            time.sleep(0.05)
        assert [each.exitcode for each in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def steps(spec):
    """Each step's updates, [ranks, tokens, hidden_size]. The last is for the backend, and one holds all-ones words."""
    generator = torch.Generator().manual_seed(0)
    updates = [torch.randn(spec.ranks, tokens, HIDDEN, generator=generator) for tokens in (1, 4, 2, 3, 3, 1, 1, 5)]
    updates = [(each * (1e5 if spec.dtype == torch.float16 else 1)).to(spec.residual_dtype) for each in updates]
    updates[3][0, 1].view(torch.uint8).fill_(0xFF)
    return updates


def _reduce_with_delays(parallel, spec):
    kernel, delays, results = LocalReduce(spec), random.Random(parallel.rank), []
    parallel.connect(kernel, DEVICE)
    sent, all_reduce = [], parallel.collectives.all_reduce
    parallel.collectives.all_reduce = lambda partial: (sent.append(len(partial)), all_reduce(partial))
    weights = ReduceWeights(norm=torch.ones(HIDDEN, device=DEVICE))
    for updates in steps(spec):
        time.sleep(delays.choice([0, 0, 0.1]))
        update = updates[parallel.rank].to(DEVICE, copy=True)
        residual = torch.zeros_like(update)
        kernel(update, residual, weights, parallel)
        results.append(residual)
    assert sent == [5]
    parallel.check_peers()
    return [each.cpu() for each in results]


CASES = [(2, torch.bfloat16), (3, torch.float16), (4, torch.bfloat16), (8, torch.float16)]


@pytest.mark.parametrize(("ranks", "dtype"), in_ci(CASES, CASES[1]), ids=str)
def test_the_sum_is_rounded_once_and_is_the_same_on_every_rank(ranks, dtype, tmp_path):
    spec = spec_for(ranks, dtype)
    for results in on_ranks(ranks, tmp_path, _reduce_with_delays, spec):
        for got, updates in zip(results[:-1], steps(spec), strict=False):
            sent = (updates * spec.wire_scale).to(dtype).double()
            expected = (sent.sum(0).float().to(dtype).double() / spec.wire_scale).to(got.dtype)
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def _fail_in_turn(parallel):
    class Unopenable(LocalConnection):
        def allocate(self, nbytes):
            if parallel.rank:
                raise OSError("no IPC here")
            return super().allocate(nbytes)

    class Unreachable(LocalConnection):
        test_polls = 20

        def allocate(self, nbytes):
            memory = super().allocate(nbytes)
            elsewhere = self.elsewhere = super().allocate(nbytes)
            if parallel.rank:
                memory.open = lambda _: elsewhere.address
            return memory

    outcomes, spec = [], spec_for(2, norm=None)
    for connection_type in (Unopenable, Unreachable):
        kernel = LocalReduce(spec)
        kernel.connection_type = connection_type
        outcomes.append(kernel.connect(parallel, DEVICE))
        update = torch.ones(1, HIDDEN, device=DEVICE)
        assert kernel(update, torch.zeros_like(update), ReduceWeights(), parallel).eq(2).all()

    mixed = (Reference if parallel.rank else LocalReduce)(spec)
    parallel.connect(mixed, DEVICE)
    update = torch.ones(1, HIDDEN, device=DEVICE)
    assert mixed(update, torch.zeros_like(update), ReduceWeights(), parallel).eq(2).all()

    kernel = LocalReduce(spec)
    parallel.connect(kernel, DEVICE)
    if parallel.rank == 0:
        kernel._peer.polls = 20
        assert kernel(update, torch.zeros_like(update), ReduceWeights(), parallel).isnan().all()
        with pytest.raises(EngineError, match="gave up waiting for tensor-parallel rank 1"):
            parallel.check_peers()
    return outcomes


def test_a_failure_on_one_rank_makes_all_fall_back_and_a_silent_rank_is_named(tmp_path):
    first, second = on_ranks(2, tmp_path, _fail_in_turn)
    assert first == second
    assert first == [
        "no custom all-reduce (on rank 1, OSError: no IPC here)",
        "no custom all-reduce (on rank 0, TimeoutError: rank 1's data never arrived)",
    ]


LOCAL_PLUGIN = f"""
    import sys
    from engine.plugin import ReduceSpec, hookimpl

    sys.path.append({str(Path(__file__).parent.parent)!r})
    api_version = 1

    @hookimpl
    def engine_kernel(target, spec):
        from support.peers import LocalReduce

        return LocalReduce(spec) if isinstance(spec, ReduceSpec) else None
"""
TWO_RANKS = ["-tp", 2, "--distributed-backend", "gloo", "--dtype", "float16", "--skip-tokenizer-init"]
TWO_RANKS += ["--num-gpu-blocks-override", 40, "--max-num-seqs", 4, "--max-num-batched-tokens", 16]


def test_it_serves_a_model_and_a_killed_rank_ends_the_other(tiny, tmp_path):
    with serve(tiny, *TWO_RANKS, env=install(tmp_path, "local", LOCAL_PLUGIN)) as server:
        assert "custom all-reduce: one-shot up to 2 tokens, two-shot up to 4 tokens" in server.log
        runs = server.greedy(random_prompts(3), 3) + server.greedy(random_prompts(1, 2, 20), 3)
        request = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=request) as live:
            lines = live.iter_lines()
            next(lines)
            waiting, killed = server.workers
            killed.kill()
            *_, error, _ = filter(None, lines)
        assert "Rank 1 was killed" in error
        assert server.process.wait(60) == 1
        assert not waiting.is_running()
    oracle.assert_within_rounding(tiny, torch.float16, runs)


@pytest.mark.matrix
@pytest.mark.parametrize("disabled", [False, True])
def test_the_flag_turns_it_off_and_ranks_without_gpus_of_their_own_go_without(tiny, disabled):
    with serve(tiny, *TWO_RANKS, "--plugin", "hopper", *["--disable-custom-all-reduce"] * disabled) as server:
        assert ("custom all-reduce" in server.log) != disabled
        assert disabled or ("ranks share a GPU" if ON_GPU else "the ranks are on a CPU") in server.log


@pytest.mark.gpu
@pytest.mark.parametrize("two_shot", [False, True])
def test_graphs_replay_it_with_ranks_as_streams(two_shot):
    ranks, tokens, hidden_size = 4, 37, 7168
    spec = spec_for(ranks, torch.bfloat16, hidden_size)
    inbox = Inbox.of(spec, programs=16)
    inboxes = torch.full((ranks, inbox.nbytes), 0xFF, dtype=torch.uint8, device=DEVICE)
    updates, residuals, outs = torch.zeros(3, ranks, tokens, hidden_size, dtype=torch.bfloat16, device=DEVICE)
    weights, peers, graphs = ReduceWeights(norm=torch.ones(hidden_size, device=DEVICE)), [], []
    for rank in range(ranks):
        peers.append(PeerAllReduce(spec, inbox, rank, [each.data_ptr() for each in inboxes], DEVICE, 2**20))
        arguments = (updates[rank], residuals[rank], weights, outs[rank])
        peers[rank](*arguments, two_shot=two_shot, tokens=0)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[rank]):
            peers[rank](*arguments, two_shot=two_shot, tokens=tokens)
    streams = [torch.cuda.Stream() for _ in range(ranks)]
    for _ in range(50):
        expected = updates.random_(-20, 20).sum(0)
        residuals.zero_()
        torch.cuda.synchronize()
        for rank in random.sample(range(ranks), ranks):
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        torch.cuda.synchronize()
        assert [peer.missing_rank for peer in peers] == [None] * ranks
        assert all(torch.equal(residual, expected) for residual in residuals)
