"""Requests that start like a prompt which is being computed. They wait for its pages, rather than compute them too."""

from collections.abc import Iterable

from engine.scheduler.request import Progress

_WORTH_WAITING = 128  # tokens; fewer take less time than the step or two that waiting costs


class Borrowers:
    def __init__(self, page_size: int, lookahead: int, *, recurrent: bool) -> None:
        self._page_size, self._lookahead, self._recurrent = page_size, lookahead, recurrent
        self._lenders: dict[Progress, tuple[Progress, int]] = {}
        """By borrower: whom it waits for, and for how many pages."""

    def __len__(self) -> int:
        return len(self._lenders)

    def enlist(self, progress: Progress, cached: int, reusable: int, seated: Iterable[Progress]) -> bool:
        """Whether it is to wait. It has `cached` pages to hand, and could use `reusable`."""
        fewest = cached + -(-_WORTH_WAITING // self._page_size)
        for lender in seated if fewest <= reusable else ():
            if lender.published < len(lender.tokens) // self._page_size and not (lender.finished or lender.paused):
                pages = self._offered(lender, progress, fewest, reusable)
                if pages >= max(fewest, lender.published + 1):
                    self._lenders[progress] = lender, pages
                    return True
        return False

    def discard(self, progress: Progress) -> None:
        self._lenders.pop(progress, None)

    def release(self) -> list[Progress]:
        """Those whose pages have come, or never will."""
        done = [
            progress
            for progress, (lender, pages) in self._lenders.items()
            if lender.published >= pages or lender.req_index < 0 or lender.paused
        ]
        for progress in done:
            lender, pages = self._lenders.pop(progress)
            progress.keys += lender.keys[len(progress.keys) : pages]  # which spares hashing them again
        return done

    def _offered(self, lender: Progress, progress: Progress, fewest: int, reusable: int) -> int:
        size = self._page_size

        def differs(page: int) -> bool:
            span = slice(page * size, (page + 1) * size + self._lookahead)
            return lender.tokens[span] != progress.tokens[span]

        # The last page first: most prompts that differ still share a system prompt.
        if lender.request.salt != progress.request.salt or differs(fewest - 1):
            return 0
        common = next(filter(differs, range(reusable)), reusable)
        if not self._recurrent:
            return common
        return max((stop // size for stop in lender.planned_stops if stop <= common * size), default=0)
