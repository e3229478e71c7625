"""The pictures of one prompt, from their parts to their places among its tokens."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from engine.frontend.media.parts import Picture, PictureError
from engine.frontend.media.reader import PictureReader
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.scheduler.image import Image, PromptImage
from engine.utils.errors import RequestError


class PlacedImages(NamedTuple):
    images: list[PromptImage]
    start: int
    """Where the first one's tokens begin, with its markers."""

    def after_truncation(self, dropped: int) -> list[PromptImage]:
        """Their places once the prompt's first `dropped` tokens are gone."""
        if dropped > self.start:
            raise RequestError(
                f"truncate_prompt_tokens would drop {dropped} tokens, and the first picture begins after {self.start}. "
                "Keep more tokens, or leave that picture out.",
                "truncate_prompt_tokens",
            )
        return [PromptImage(each.image, [(at - dropped, size) for at, size in each.runs]) for each in self.images]


class PromptPictures:
    """One prompt's pictures, and the steps that put their tokens into it.

    In order: `surround` the text, tokenize it, `check_count`, `read` and `add` each picture, and `expand`.
    """

    def __init__(
        self,
        reader: PictureReader,
        tokenizer: Callable[[], Tokenizer],
        pictures: Sequence[Picture],
        processor_kwargs: Mapping[str, Any] | None,
        cache_salt: str | None,
    ) -> None:
        """`tokenizer` raises RequestError if there is none. Some models need none for a prompt of token ids."""
        self.pictures = pictures
        self.resizer = reader.resizer(processor_kwargs)
        self._reader = reader
        self._cache_salt = cache_salt
        self._tokenizer = tokenizer
        self._processor = self.resizer.processor
        self._field = pictures[0].field
        self._images: list[Image] = []
        self._num_features = 0

    def surround(self, text: str) -> str:
        """The prompt with the text that the model wants around each placeholder."""
        if not (around := self._processor.surrounding_text):
            return text
        placeholder = self._tokenizer().decode([self._processor.placeholder])
        return text.replace(placeholder, around + placeholder + around) if placeholder else text

    def surround_tokens(self, tokens: list[int]) -> list[int]:
        """As `surround`, for token ids. White space beside a placeholder is tokenized again, since it may merge."""
        if not self._processor.surrounding_text:
            return tokens
        tokenizer, placeholder = self._tokenizer(), self._processor.placeholder
        is_blank = functools.cache(lambda token: token == placeholder or tokenizer.decode([token]).isspace())
        surrounded = []
        for _, group in itertools.groupby(tokens, is_blank):
            run = list(group)
            surrounded += self._encode(self.surround(tokenizer.decode(run))) if placeholder in run else run
        return surrounded

    def check_count(self, tokens: Sequence[int]) -> None:
        token = self._processor.placeholder
        found = sum(each == token for each in tokens)
        if found == len(self.pictures):
            return
        counts = f"Pictures: {len(self.pictures)}. Placeholders for them in the prompt: {found}."
        if self._field != "multi_modal_data":
            raise RequestError(f"{counts} The chat template loses some: put them in a user's message.", self._field)
        try:
            name = f"{self._tokenizer().decode([token])} (token {token})"
        except RequestError:
            name = f"token {token}"
        raise RequestError(f"{counts} Write {name} once for each picture.", self._field)

    def read(self, index: int) -> Image:
        """Fetches, decodes and resizes one picture. Slow, and thread-safe."""
        try:
            return self._reader.read(self.pictures[index].source, self.resizer, self._cache_salt)
        except PictureError as error:
            raise RequestError(f"Picture {index + 1} of {len(self.pictures)} {error}.", self._field) from None

    def add(self, image: Image, max_length: int, *, only_counted: bool = False) -> None:
        """Takes the next picture. Refuses the prompt once its pictures alone are too long, so that no more are read."""
        self._images.append(image)
        self._num_features += self._processor.num_features(image.grid)
        if self._num_features > max_length:
            limit = "The most that can be counted" if only_counted else "This model's maximum context length"
            raise RequestError(
                f"{limit} is {max_length} tokens. The prompt has {self._num_features} in its pictures alone, up to "
                f"picture {len(self._images)} of {len(self.pictures)}. Send fewer or smaller pictures.",
                self._field,
            )

    def expand(self, tokens: Sequence[int]) -> tuple[list[int], PlacedImages]:
        """Replaces each placeholder with its picture's tokens."""
        processor = self._processor
        places = [index for index, token in enumerate(tokens) if token == processor.placeholder]
        expanded = list(tokens[: places[0]])
        placed = []
        for image, place, following in zip(self._images, places, [*places[1:], len(tokens)], strict=True):
            own = processor.tokens(image.grid, self._encode)
            placed.append(PromptImage(image, _runs(own, processor.image_token, len(expanded))))
            expanded += own
            expanded += tokens[place + 1 : following]
        self._images = []
        return expanded, PlacedImages(placed, places[0])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer().encode(text, add_special_tokens=False)


def _runs(tokens: Sequence[int], image_token: int, start: int) -> list[tuple[int, int]]:
    runs = []
    for token, run in itertools.groupby(tokens):
        length = len(list(run))
        if token == image_token:
            runs.append((start, length))
        start += length
    return runs
