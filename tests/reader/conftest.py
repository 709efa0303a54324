import pytest
import torch

from nestling.data import train_tokenizer
from tests.models.tiny import tiny_model


@pytest.fixture(scope="session")
def text():
    return "".join(f"Line {n}: the naïve café sold {n * n} crêpes, 漢字 and 🙂 too.\n" for n in range(16))


@pytest.fixture(scope="session")
def tokenizer(text):
    return train_tokenizer([text.encode("ascii", "ignore").decode()], 280)


@pytest.fixture(scope="session")
def folder(tokenizer, tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("first")
    tiny_model("hope", (32, 96), vocab_size=len(tokenizer), chunk_size=16).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
