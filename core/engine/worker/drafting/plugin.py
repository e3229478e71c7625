"""The bundled methods of speculative decoding."""

from engine.spec.drafter import DraftMethod
from engine.spec.hooks import API_VERSION, hookimpl
from engine.worker.drafting.mtp import MtpMethod
from engine.worker.drafting.ngram import NgramMethod

api_version = API_VERSION


@hookimpl
def engine_drafters() -> list[DraftMethod]:
    return [NgramMethod(), MtpMethod()]
