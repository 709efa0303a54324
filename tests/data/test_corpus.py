import json

from nestling.data.corpus import Corpus, Text, fit_tokenizer, hold_out, survey


def text_of(*documents):
    pieces = [[document[start : start + 1000] for start in range(0, len(document), 1000)] for document in documents]
    return Text(lambda: pieces, sum(map(len, documents)))


def numbered_words(first, last):
    return "".join(f"{number:07} " for number in range(first, last))


def test_the_splits_share_nothing_lose_nothing_and_come_from_all_along():
    train, valid = hold_out(text_of(numbered_words(0, 30_001), numbered_words(30_001, 80_000)), 0.2, 10**6)
    train_words, valid_words = ("".join(split.pieces()).split() for split in (train, valid))
    assert sorted(map(int, train_words + valid_words)) == list(range(80_000))
    assert (len(valid_words), valid.characters) == (16_000, 128_000)
    assert {int(word) // 10_000 for word in valid_words} == set(range(8))


def test_the_tokenizer_never_sees_the_validation_text():
    train, valid = hold_out(text_of("plain words " * 75 + "zqx " * 25), 0.1, 1000)
    assert "".join(valid.pieces()) == "zqx " * 25
    vocabulary = fit_tokenizer(train, 400).get_vocab()
    assert "Ġwords" in vocabulary
    assert not any("zq" in token for token in vocabulary)


def test_validation_is_capped_in_tokens_and_counts_its_own_bytes(tmp_path):
    train, valid = text_of("first text. " * 50, "second text."), text_of("日本語" * 5000)
    Corpus.write(tmp_path, fit_tokenizer(train, 300), train, valid, 600, progress=lambda share: None)
    corpus = Corpus.open(tmp_path)
    assert corpus.tokenizer.decode(corpus.train.ids) == f"<|start|>{'first text. ' * 50}<|start|>second text.<|start|>"
    assert len(corpus.valid.ids) - 2 == corpus.valid_bytes == 600


def test_a_digest_follows_the_text_and_not_how_it_was_saved(tmp_path):
    contents = {"a.txt": b"x\ny", "b.txt": b"\xef\xbb\xbfx\r\ny", "c.jsonl": json.dumps({"text": "x\nz"}).encode()}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    text, digests = survey([tmp_path / name for name in contents])
    assert text.characters == 9
    assert digests[0] == digests[1] != digests[2]
