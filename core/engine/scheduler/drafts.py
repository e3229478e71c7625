"""Gives drafts to the rows of a step that only decodes."""

from engine.scheduler.block_pool import PagePool
from engine.scheduler.request import Progress
from engine.scheduler.snapshots import Snapshots
from engine.scheduler.speculation import Record, SpeculationPolicy
from engine.scheduler.step import Draft, NewBlocks, Step


class Drafts:
    def __init__(self, policy: SpeculationPolicy, pool: PagePool, page_size: int, snapshots: Snapshots | None) -> None:
        self._policy, self._pool, self._page_size, self._snapshots = policy, pool, page_size, snapshots

    def add(self, step: Step, seated: dict[int, Progress]) -> None:
        """Makes a planned step into one that verifies, if it can be and that pays."""
        policy = self._policy
        if not 0 < len(step.rows) <= len(policy.costs) or step.admissions or step.prompt_logprobs:
            return
        if not all(row.samples and row.length == 1 for row in step.rows):
            return
        running, offers, guesses = [seated[row.req_index] for row in step.rows], [], []
        for progress in running:
            record = progress.record = progress.record or Record(policy.proposer(progress.tokens))
            guess = policy.guess(record, progress.tokens, len(running))
            offers.append((record, 0 if guess == [] else min(policy.drafts, self._room(progress))))
            guesses.append(guess)
        if not policy.pays(offers):
            for progress, (record, _), guess in zip(running, offers, guesses, strict=True):
                policy.sit_out(record, len(progress.tokens), guess)
            return
        drafts = {}
        for progress, (_, wanted), guess in zip(running, offers, guesses, strict=True):
            # The guess starts after the known tokens, and so with any that a step in flight will add.
            drafts[progress.req_index] = Draft(
                self._reserve(progress, wanted, step), (guess or [])[progress.num_output_placeholders - 1 :]
            )
            progress.pending_drafts += drafts[progress.req_index].size
        if any(draft.size for draft in drafts.values()):
            step.rows.sort(key=lambda row: -drafts[row.req_index].size)
            step.drafts = [drafts[row.req_index] for row in step.rows]

    def _room(self, progress: Progress) -> int:
        """A ban is lifted, and a state is saved, at an exact position. Drafts stop in time for it to be known."""
        end, banned_before = progress.computed, progress.request.sampling.banned_before
        furthest = progress.limit - 1
        if end < banned_before:
            furthest = min(furthest, banned_before - 2)
        if self._snapshots:
            furthest = min(furthest, self._snapshots.next_save(end) - 2)
        return max(furthest - end - progress.pending_drafts, 0)

    def _reserve(self, progress: Progress, drafts: int, step: Step) -> int:
        """How many of the drafts get pages. Nobody is preempted for them. Those of rejected drafts serve again."""
        end = progress.computed + progress.pending_drafts
        missing = min(-(-(end + drafts) // self._page_size) - len(progress.pages), self._pool.available)
        if missing > 0 and (pages := self._pool.take(missing)):
            step.new_blocks.append(NewBlocks(progress.req_index, 0, len(progress.pages), pages))
            progress.pages += pages
        return min(drafts, len(progress.pages) * self._page_size - end)
