"""The reply of /v1/completions."""

from collections.abc import Iterable, Sequence

from engine.frontend.outputs import Logprob
from engine.server.openai.choices_writer import ChoicesWriter, encoded
from engine.server.protocol.bodies import ChoicesRequest
from engine.server.protocol.choice import Choice
from engine.server.protocol.errors import Json


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        body: ChoicesRequest,
        choices: Sequence[Choice],
        echoes: list[tuple[str, str]],
        *,
        top: int,
        prompt_only: bool,
    ) -> None:
        """`echoes` has the text of each choice's prompt, and of its first token."""
        super().__init__(model, body, choices)
        self._echoes, self._prompt_only, self._top = echoes, prompt_only, top
        self._echoed: dict[Choice, Json] = {}

    def read_prompt(self, choice: Choice) -> None:
        super().read_prompt(choice)
        if self._echoes and choice.output.logprobs is not None:
            self._echoed[choice] = self._echo(choice)

    def _choice(self, choice: Choice) -> Json:
        output, tokens, offset = choice.output, choice.tokens, choice.characters
        pieces = [] if self._prompt_only else choice.read()
        echo = self._echoes[choice.index][0] if self._echoes else ""
        written: Json = {
            "index": choice.index,
            "text": ("" if tokens else echo) + (pieces[0][1] if pieces else ""),
            "logprobs": None,
            "finish_reason": "length" if self._prompt_only else output.finish_reason,
            "stop_reason": None if self._prompt_only else output.stop_reason,
        }
        if output.logprobs is not None:
            opening = self._echoes and not tokens
            columns = self._echoed.pop(choice, {}) or self._echo(choice) if opening else _no_columns()
            written["logprobs"] = columns
            self._add_steps(columns, output.logprobs[tokens : choice.tokens], len(echo) + offset)
        if self._with_ids:
            written["token_ids"] = output.token_ids[tokens : choice.tokens]
        return written if tokens else written | self._about_prompt(choice)

    def _echo(self, choice: Choice) -> Json:
        """The logprob columns of the echoed prompt. Its first token has no logprob."""
        (echo, first), columns = self._echoes[choice.index], _no_columns()
        name = self._name(choice.reply.request.prompt[0], Logprob(0, 0, first))
        for column, value in zip(columns.values(), (name, None, None, 0), strict=True):
            column.append(value)
        steps = filter(None, choice.reply.prompt_logprobs())
        self._add_steps(columns, steps, len(first) if echo.startswith(first) else 0)  # the text shows no added BOS
        return columns

    def _add_steps(self, columns: Json, steps: Iterable[dict[int, Logprob]], offset: int) -> None:
        for step in steps:
            token, chosen = next(iter(step.items()))
            top: dict[str, float] = {}
            for other, logprob in sorted(step.items(), key=lambda item: item[1].rank):
                if other == token or logprob.rank <= self._top:
                    top.setdefault(self._name(other, logprob), logprob.logprob)  # parts of characters all read alike
            for column, value in zip(
                columns.values(), (self._name(token, chosen), chosen.logprob, encoded(top), offset), strict=True
            ):
                column.append(value)
            offset += len(chosen.decoded_token or "")


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
