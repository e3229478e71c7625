"""One reply as it grows: its tokens, its text and logprobs, and the search for stop strings."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from engine.config.sampling_params import SamplingParams
from engine.frontend.outputs import CompletionOutput, Logprob
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.scheduler.request import Request, Update
from engine.scheduler.step import Logprobs
from engine.worker.structured.rules import TokenRules

_NOT_NUMBERS = "The model's logits were not numbers. If it runs in float16, try --dtype bfloat16."


class Reply:
    """The frontend's state of one sequence. `output.text` only grows: a possible start of a stop string waits."""

    def __init__(self, request: Request, index: int, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self.request, self._params = request, params
        self._tokenizer = tokenizer = tokenizer if params.detokenize else None
        self._stream = tokenizer and tokenizer.stream(request.prompt, skip_special_tokens=params.skip_special_tokens)
        self._held = ""
        self._prompt_logprobs: list[Logprobs] | None = None
        self.rules: TokenRules | None = None
        self.dead_end = False
        """Whether it failed because its grammar or token rules allowed no next token."""
        self.vector: bytes | None = None
        """A pooling model's result, in fp32."""
        self.cached_tokens = 0
        self.submitted_at = 0.0
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        """All three times are `time.monotonic`'s. This one and `scheduled_at` are set with the first token."""
        reporting = params.logprobs is not None
        self.output = CompletionOutput(index, "", [], 0.0 if reporting else None, [] if reporting else None, None, None)

    def prompt_logprobs(self) -> Iterator[dict[int, Logprob] | None]:
        """Each prompt token's logprobs, once the first token has come. Slow for a long prompt, and thread-safe."""
        if (entries := self._prompt_logprobs) is not None:
            pairs, decode = zip(self.request.prompt[1:], entries, strict=True), functools.cache(self._decode_token)
            yield None
            yield from (_logprob_dict(token, logprobs, decode) for token, logprobs in pairs)

    def token_bytes(self, token: int, logprob: Logprob) -> bytes:
        text = logprob.decoded_token or ""
        return self._tokenizer.part_of_text(token) if self._tokenizer and "\ufffd" in text else text.encode()

    def show_markers(self, markers: Mapping[int, str]) -> None:
        """Keeps these special tokens in the text, for a parser."""
        if self._stream:
            self._stream.markers = markers

    def add(self, update: Update) -> None:
        output, params = self.output, self._params
        self.cached_tokens = update.cached_tokens
        output.finish_reason = update.finish_reason
        if first_token := update.first_token:
            self.first_token_at = time.monotonic()
            self.scheduled_at = max(self.first_token_at - first_token.seconds, self.submitted_at)
            self._prompt_logprobs = None if params.prompt_logprobs is None else first_token.prompt_logprobs
        if update.finish_reason == "error":
            output.stop_reason = update.error or _NOT_NUMBERS
            self.dead_end = update.error is not None
            return
        if update.vector is not None:
            self.vector = update.vector
            return
        output.token_ids.append(update.token)
        if update.logprobs and output.logprobs is not None:
            output.logprobs.append(_logprob_dict(update.token, update.logprobs, self._decode_token))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + update.logprobs.chosen
        stopped = update.finish_reason == "stop"
        if stopped and update.token in (params.stop_token_ids or ()):
            output.stop_reason = update.token
        if self._stream:
            searched = len(self._held)
            if not stopped or params.include_stop_str_in_output:
                self._held += self._stream.add(update.token)
            if update.finish_reason:
                self._held += self._stream.flush()
            self._release(params.stop or (), searched if len(output.token_ids) > params.min_tokens else len(self._held))

    def _release(self, stops: Sequence[str], searched: int) -> None:
        """Moves held text to the output, up to a stop string that ends after its first `searched` characters."""
        output, held = self.output, self._held
        found = [
            (start + len(stop), start, stop)
            for stop in stops
            if (start := held.find(stop, max(searched + 1 - len(stop), 0))) >= 0
        ]
        if found:
            end, start, output.stop_reason = min(found)
            output.finish_reason = "stop"
            safe = end if self._params.include_stop_str_in_output else start
        elif output.finish_reason or not stops:
            safe = len(held)
        else:
            safe = next(i for i in range(len(held) + 1) if any(stop.startswith(held[i:]) for stop in stops))
        text, output.text = output.text, ""  # Python appends in place only to a string that nothing else holds
        text += held[:safe]
        output.text, self._held = text, held[safe:]

    def _decode_token(self, token: int) -> str | None:
        return self._tokenizer.decode([token]) if self._tokenizer else None


def _logprob_dict(chosen: int, logprobs: Logprobs, decode: Callable[[int], str | None]) -> dict[int, Logprob]:
    ranked = {chosen: (logprobs.chosen, logprobs.rank)}
    for rank, (token, value) in enumerate(zip(logprobs.top_tokens, logprobs.top_values, strict=True), 1):
        ranked[token] = value, rank
    return {token: Logprob(value, rank, decode(token)) for token, (value, rank) in ranked.items()}
