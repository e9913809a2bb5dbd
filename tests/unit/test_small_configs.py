"""A small config still trains, and has every kind of module that the real one has."""

import pytest
import torch
import transformers

from sweepgrad.audit.size import configs


def built(config, device):
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "deepseek_v3", "gemma3_text", "qwen3_next", "gpt_oss"])
def test_a_small_model_keeps_its_kinds_of_layer(kind):
    config = transformers.AutoConfig.for_model(kind)
    real, layers = built(config, "meta"), set(getattr(config, "layer_types", ()))
    configs.shrink(config)
    small, tokens = built(config, "cpu"), torch.arange(3, 11)[None]
    assert set(map(type, small.modules())) == set(map(type, real.modules()))
    assert set(getattr(config, "layer_types", ())) == layers
    assert small.num_parameters() < 20e6
    assert small(tokens, labels=tokens, use_cache=False).loss.isfinite()
