import argparse
import inspect
import itertools

import pytest
from tokenizers import Tokenizer, models, normalizers, trainers
from transformers import PreTrainedTokenizerFast

from nestling.data import encode_pieces, load_tokenizer, start_token_id, train_tokenizer
from nestling.errors import InputError

SOURCE = inspect.getsource(argparse)[:50_000]
TEXTS = {
    "source": SOURCE,
    "one letter": "b" + "a" * 40_001,
    "spaces": "x" + " " * 40_001 + "y",
    "digits": "1234567" * 6000,
    "wide characters": "日本語😀é" * 8000,
    "spelled special token": "<|start|> and <s>" * 2500,
    "short": "hi",
    "empty": "",
}


@pytest.fixture(scope="module")
def byte_level():
    return train_tokenizer([SOURCE, "a" * 200], 600)


@pytest.fixture(scope="module")
def prefixed():
    """Like Llama 2's: it marks the start of the text, and does not split words before merging."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>"], show_progress=False)
    tokenizer.train_from_iterator([*SOURCE.splitlines(), *["a" * 16] * 50], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")


@pytest.mark.parametrize("kind", ["byte_level", "prefixed"])
@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_ids_of_one_go(request, kind, name):
    tokenizer, text = request.getfixturevalue(kind), TEXTS[name]
    pieces = (text[start : start + 777] for start in range(0, len(text), 777))
    ids = list(itertools.chain.from_iterable(encode_pieces(tokenizer, pieces)))
    assert ids == tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert start_token_id(tokenizer) not in ids


@pytest.mark.parametrize("piece", ["some words ", "a"])
def test_an_endless_text_is_tokenised_as_it_comes(byte_level, piece):
    batches = itertools.islice(encode_pieces(byte_level, itertools.repeat(piece * 1000)), 6)
    assert all(0 < len(byte_level.decode(ids)) < 40_000 for ids in batches)


def test_a_saved_tokenizer_spells_text_that_it_never_saw(byte_level, tmp_path):
    byte_level.save_pretrained(tmp_path)
    tokenizer, text = load_tokenizer(str(tmp_path)), "Ünseen , 文字\t<|start|> it 's\n"
    assert len(tokenizer) == 600
    assert tokenizer.decode(next(encode_pieces(tokenizer, [text]))) == text


@pytest.mark.parametrize("content", [None, "{", '{"added_tokens": [], "model": 3}'])
def test_a_folder_without_a_sound_tokenizer_is_named(tmp_path, byte_level, content):
    if content:
        byte_level.save_pretrained(tmp_path)
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match=tmp_path.name):
        load_tokenizer(str(tmp_path))
