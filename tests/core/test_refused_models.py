"""Models that are known and not served."""

import pytest

from engine import EngineError
from engine.platform.registry import Registry


@pytest.mark.parametrize("name", ["DeepseekV41ForCausalLM", "KimiK3ForConditionalGeneration"])
def test_it_is_refused_with_the_reason_and_never_suggested(name):
    registry = Registry.load()
    with pytest.raises(EngineError, match=f"{name} is not supported: .* transformers has no implementation"):
        registry.architecture([name])
    with pytest.raises(EngineError, match="LlamaForCausalLM") as unknown:
        registry.architecture(["Unknown"])
    assert name not in str(unknown.value)
