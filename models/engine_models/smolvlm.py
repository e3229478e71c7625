"""SmolVLM and Idefics3: a Llama beside a SigLIP tower."""

from engine import EngineError
from engine.layers import Architecture, Config, Context, DecoderNames, Model
from engine_models.llama import build_llama
from engine_models.vision.siglip import SMOLVLM

_TEXT = "model.text_model"
_FRAME = DecoderNames(embedding=f"{_TEXT}.embed_tokens", blocks=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm")


def build_smolvlm(config: Config, context: Context) -> Model:
    text = config.values.get("model_type")
    if text not in ("llama", "idefics3", "smolvlm"):  # a text config without a type is a Llama's
        raise EngineError(f"This checkpoint's text model is {text!r}. Use a checkpoint whose text model is a Llama.")
    return build_llama(config, context, names=_FRAME, vision=("model.vision_model.*", "model.connector.*"))


ARCHITECTURES = [
    Architecture("Idefics3ForConditionalGeneration", build_smolvlm, vision=SMOLVLM),
    Architecture("SmolVLMForConditionalGeneration", build_smolvlm, vision=SMOLVLM),
]
