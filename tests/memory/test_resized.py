"""Memories whose width is not the model's."""

import pytest
import torch

from nestling.errors import InputError
from nestling.models import NestlingConfig, NestlingForCausalLM, cache_bytes, load


def model_of(mixer, hidden_size, **settings):
    shape = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "levels": ()}
    return NestlingForCausalLM(NestlingConfig(mixer, hidden_size=hidden_size, **shape | settings)).eval()


@pytest.mark.parametrize("mixer", ["hope", "gated_delta", "attention"])
def test_the_state_follows_from_the_mixers_size_and_carries_the_text(mixer, tmp_path):
    model = model_of(mixer, 24, mixer_size=8)
    narrow = model_of(mixer, 8)
    assert cache_bytes(model.config, tokens=10) == cache_bytes(narrow.config, tokens=10)
    assert model.bounded == narrow.bounded

    ids = torch.randint(50, (2, 40))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    cache = loaded.new_cache(2)
    pieces = [loaded.hidden_states(piece, cache) for piece in ids.split(15, 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.hidden_states(ids), atol=1e-4, rtol=1e-4)


def test_the_heads_must_divide_the_mixers_size():
    with pytest.raises(InputError, match=r"mixer_size \(7\)"):
        model_of("hope", 24, mixer_size=7)
