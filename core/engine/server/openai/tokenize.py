"""/tokenize and /detokenize."""

from typing import Any

from pydantic import StrictInt

from engine.frontend.frontend import Frontend
from engine.server.openai.chat import Templated
from engine.server.protocol.bodies import Body, Listed
from engine.server.protocol.errors import Json
from engine.server.protocol.turn import Turn
from engine.utils.errors import RequestError


class Tokenize(Templated):
    prompt: str | None = None
    messages: Listed[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def answer(self, front: Frontend) -> Json:
        if self.messages is not None and self.prompt is None:
            turn = Turn(conversation=self.conversation(self.messages), add_special_tokens=bool(self.add_special_tokens))
            tokens = turn.tokenize(front)
        elif self.prompt is not None and self.messages is None:
            for name in Templated.model_fields.keys() - Body.model_fields.keys():
                if getattr(self, name):
                    raise RequestError(f"`{name}` needs `messages` in place of `prompt`.", name)
            tokens = front.tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens is not False)
        else:
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        names = front.tokenizer.original.convert_ids_to_tokens(tokens) if self.return_token_strs else None
        return {"count": len(tokens), "max_model_len": front.max_length, "tokens": tokens, "token_strs": names}


class Detokenize(Body):
    tokens: Listed[StrictInt]

    def answer(self, front: Frontend) -> Json:
        return {"prompt": front.tokenizer.decode(front.checked(self.tokens, "tokens"))}
