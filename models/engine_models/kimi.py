"""Kimi K2.5 to K2.7: DeepSeek-V3's architecture, beside a vision tower."""

from engine.layers import Architecture, Config, Context, Model
from engine_models.deepseek import build_deepseek_v3
from engine_models.vision.moonvit import MOONVIT


def build_kimi_k25(config: Config, context: Context) -> Model:
    return build_deepseek_v3(config, context, prefix="language_model.", vision=("*vision_tower.*", "*mm_projector.*"))


ARCHITECTURES = [
    Architecture("KimiK25ForConditionalGeneration", build_kimi_k25, vision=MOONVIT),
    Architecture("Kimi_K25ForConditionalGeneration", build_kimi_k25, vision=MOONVIT),  # as transformers saves it
]
