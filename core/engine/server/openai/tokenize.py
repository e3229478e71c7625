"""/tokenize and /detokenize."""

from typing import Any

from fastapi import Response
from pydantic import StrictInt

from engine.server.openai.chat import TemplatedRequest
from engine.server.protocol import limits
from engine.server.protocol.bodies import Listed, RequestBody
from engine.server.protocol.errors import json_response
from engine.server.protocol.turn import ChatTurn
from engine.server.serving import Serving
from engine.utils.errors import RequestError


class TokenizeRequest(TemplatedRequest):
    prompt: str | None = None
    messages: Listed[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(RequestBody):
    tokens: Listed[StrictInt]


async def tokenize(serving: Serving, body: TokenizeRequest) -> Response:
    """The token ids of a prompt, or of a conversation as the chat template renders it."""
    serving.check_model(body.model)
    if body.messages is not None and body.prompt is None:
        prompt = await serving.render(ChatTurn(conversation=body.conversation(body.messages)), body)
        tokens = await serving.tokenize_chat(prompt, None, add_special_tokens=bool(body.add_special_tokens))
    elif body.prompt is not None and body.messages is None:
        for name in TemplatedRequest.model_fields.keys() - RequestBody.model_fields.keys():
            if getattr(body, name):
                raise RequestError(f"`{name}` needs `messages` in place of `prompt`.", name)
        (tokens,) = await serving.tokenize([body.prompt], None, add_special_tokens=body.add_special_tokens is not False)
    else:
        raise RequestError("Give either `prompt` or `messages`.", "prompt")
    names = None
    if body.return_token_strs:
        names = await serving.in_thread(serving.frontend.tokenizer.original.convert_ids_to_tokens, tokens)
    limit = serving.frontend.max_length
    return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names})


async def detokenize(serving: Serving, body: DetokenizeRequest) -> Response:
    """The text of token ids."""
    serving.check_model(body.model)
    limits.check_token_count(len(body.tokens), serving.frontend.max_tokenized)
    tokens = await serving.in_thread(serving.frontend.checked, body.tokens, "tokens")
    return json_response({"prompt": await serving.in_thread(serving.frontend.tokenizer.decode, tokens)})
