"""The grammars of a leader's requests. Slow work goes to threads, and only its own request is paused meanwhile."""

import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from engine.scheduler.request import Request, Update
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.step import Masks, Step
from engine.worker.structured.guide import Compiler, GrammarError, Guide
from engine.worker.structured.rules import CompiledRules, RuleGuide
from engine.worker.structured.vocabulary import Vocabulary

_SLOW_SECONDS = 0.002  # for a mask; most take a fiftieth of that
_THREADS, _STACK_BYTES = 2, 32 * 2**20


class Guides:
    _compiler: Compiler

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._guides: dict[int, Guide | RuleGuide] = {}
        self._slow: set[int] = set()
        """Paused until the token that is in flight has arrived, and a thread has made the mask after it."""
        self._jobs: dict[int, Future[bytes | None]] = {}
        self._done: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.stack_size(_STACK_BYTES)
        # Two pools, so that no running request waits for a new one's grammar to compile.
        self._compiling, self._masking = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Builds the compiler. It comes before any request, which it would stall."""
        self._compiler = Compiler(vocabulary)

    def add(self, request: Request, rules: CompiledRules | None = None) -> None:
        grammar = Guide(self._compiler, request, request.grammar) if request.grammar else None
        guide = RuleGuide(request.id, rules, grammar) if rules else grammar
        if guide:
            self._guides[request.id] = guide
        if guide and grammar:
            self._scheduler.pause(request.id)
            self._mask_in_thread(guide, self._compiling)

    def remove(self, id_: int) -> None:
        self._guides.pop(id_, None)
        self._slow.discard(id_)
        if job := self._jobs.pop(id_, None):
            job.cancel()

    def advance(self, updates: list[Update]) -> None:
        for update in updates if self._guides else ():
            if update.finish_reason:
                self.remove(update.id)
            elif guide := self._guides.get(update.id):
                guide.advance(update.token)
        for id_ in self._slow.intersection(update.id for update in updates) if self._slow else ():
            self._slow.remove(id_)
            self._mask_in_thread(self._guides[id_], self._masking)

    def masks(self, step: Step, drafts: list[list[int]], width: int) -> tuple[Masks, list[Update]]:
        """The step's bitmasks, and any failures. Call it once its guided requests' earlier tokens have arrived.

        A request has `width` rows of logits. In a step that verifies, each has its `drafts`.
        """
        logits_indices, bits, failures = [], [], []
        for index, row in enumerate(row for row in step.rows if row.samples):
            if not (guide := self._guides.get(step.guided.get(row.req_index, -1))):
                continue
            try:
                masks = [guide.mask(), *(guide.masks_after(drafts[index], _SLOW_SECONDS) if drafts else ())]
            except GrammarError as error:
                failures.append(self._fail(guide.id, error))
                continue
            for logits_index, mask in enumerate(masks, index * width):
                if mask:
                    logits_indices.append(logits_index)
                    bits.append(mask)
            if guide.seconds > _SLOW_SECONDS:
                self._slow.add(guide.id)
                self._scheduler.pause(guide.id)
        return Masks(logits_indices, b"".join(bits)), failures

    def collect(self, seconds: float) -> list[Update]:
        """Resumes the requests whose threads are done, waiting so long for the first. Returns the failures."""
        failures = []
        while self._jobs:
            try:
                id_ = self._done.get(timeout=seconds)
            except queue.Empty:
                break
            seconds = 0
            try:
                if job := self._jobs.pop(id_, None):
                    job.result()
                    self._scheduler.resume(id_)
            except GrammarError as error:
                failures.append(self._fail(id_, error))
        return failures

    def _mask_in_thread(self, guide: Guide | RuleGuide, threads: ThreadPoolExecutor) -> None:
        job = self._jobs[id_ := guide.id] = threads.submit(guide.mask)
        job.add_done_callback(lambda _: self._done.put(id_))

    def _fail(self, id_: int, error: GrammarError) -> Update:
        self.remove(id_)
        return self._scheduler.fail(id_, f"The reply's grammar could not go on: {error}")
