import pytest

from tests.graft.tiny import tiny_graft
from tests.models.tiny import tiny_model


@pytest.fixture
def model(request, seeded):
    kind = getattr(request, "param", ())
    if kind[:1] == ("gate_graft",):
        return tiny_graft(levels=kind[1], lora_rank=2, memory="mag")
    return tiny_graft(levels=kind[1], lora_rank=2) if kind[:1] == ("graft",) else tiny_model(*kind)
