"""Lark grammars that force tool calls, or that let reasoning come before a structured answer."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from engine.frontend.chat.calls import layout
from engine.frontend.chat.lark import ANYTHING, Lark, quoted, without
from engine.frontend.chat.nested_grammar import NestedGrammar
from engine.frontend.chat.quoted_grammar import QuotedGrammar
from engine.frontend.chat.tag_grammar import TagGrammar
from engine.frontend.structured.schemas import enforceable, without_unlisted_keys
from engine.spec.formats import ReasoningFormat, ToolFormat
from engine.utils.errors import RequestError


class Grammar(Lark):
    """The grammar of one reply."""

    def __init__(self, markers: Mapping[int, str]) -> None:
        super().__init__(markers)
        self._from_marker: dict[str, str] = {}
        """For a rule of `calls` whose section opens with plain text: the same, from its first marker on."""

    def nested(self, lark: str) -> str:
        return self.rule(f"%lark {{\n{lark}\n}}")

    def calls(
        self, form: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], strict: Container[str], *, many: bool
    ) -> str:
        """At least one call to these tools, by name. Only a strict one is refused for what cannot be enforced."""
        options = []
        for name, schema in schemas.items():
            before, after = layout(form, name)
            lenient = name not in strict
            closed = enforceable(without_unlisted_keys(dict(schema)), lenient=lenient) | {"type": "object"}
            if not (form.argument or form.quote or form.tag_prefix):
                arguments = self.json(closed, lenient=lenient)
            else:
                try:
                    kind = NestedGrammar if form.tag_prefix else QuotedGrammar if form.quote else TagGrammar
                    arguments = kind(self, form, closed, lenient=lenient).arguments()
                except ValueError as error:
                    raise RequestError(
                        f"The schema of the tool {name!r} cannot be enforced in this model's format: {error}. "
                        "Simplify it.",
                        "tools",
                    ) from None
            options.append(f"{self.spell(before)} {arguments} {self.spell(after)}")
        call = self.rule(" | ".join(options))
        more = f"({self.spell(form.separator)} {call})*" if many and form.parallel else ""
        rest = f"{call} {more} {self.spell(form.section[1])}"
        whole = self.rule(f"{self.spell(form.section[0])} {rest}")
        if lead := self._lead(form):
            self._from_marker[whole] = self.rule(f"{self.spell(form.section[0].removeprefix(lead))} {rest}")
        return whole

    def _lead(self, form: ToolFormat) -> str:
        """The text before the first marker in the section's start, if it has one."""
        lead = self._words.split(form.section[0])[0]
        return "" if lead == form.section[0] else lead

    def text_or_calls(self, form: ToolFormat, calls: str, opening: str = "") -> str:
        """Free text after the expression `opening`, or `calls`."""
        if form.bare:
            return rf"(/\s*[^\s{{](?s:.*)/ | {calls})"
        # The text could hold a marker that is no token, and then nothing would check the call that follows.
        starters = [form.section[0].strip(), form.start.strip(), form.head_start if form.start_optional else ""]
        free = self.terminal(without(*(each for each in starters if each and each not in self.tokens)))
        if calls in self._from_marker:  # the lexer takes the lead as part of the free text
            leading = self.followed_by(free, self._lead(form).lstrip())
            return f"({opening} {free} | {leading} {self._from_marker[calls]})"
        return f"{free} {calls}?" if self.opens_with_a_token(form) else f"({opening} {free} | {calls})"

    def after_reasoning(self, form: ReasoningFormat, answer: str, *, opened: bool, shortcut: Sequence[str] = ()) -> str:
        """Free reasoning, then `answer`. A rule in `shortcut` may end the reasoning without its marker."""
        end = form.end.strip()
        resume = self.spell(form.resume) or r"/\n{1,2}/?"
        if end in self.tokens:
            ending = " | ".join([f"{self.spell(end)} {resume} {answer}", *shortcut])
            # The reasoning may go on after a call, or one that the model only quotes would have to be its last word.
            quotes = "".join(f" ({rule} {ANYTHING})*" for rule in [*shortcut, *self._from_marker.values()])
            rest = f"{ANYTHING}{quotes} ({ending})"
        else:
            rest = f"{self.rule(f'{ANYTHING} {quoted(end)}', '[lazy]')} {resume} {answer}"
        if opened:
            return rest
        starts = dict.fromkeys([form.start.strip(), form.start.rstrip()])
        skipped = f"({self.spell(end)})? ({answer})" if form.skips_with_end else answer
        return f"({' | '.join(map(self.spell, starts))}) {rest} | {skipped}"

    def opens_with_a_token(self, form: ToolFormat) -> bool:
        """Whether calls begin with a token that nothing else in a reply does."""
        return not form.bare and (form.tag_prefix or (form.section[0] or form.start).strip()) in self.tokens
