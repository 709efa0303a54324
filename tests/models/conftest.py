import pytest

from tests.models.tiny import tiny_model


@pytest.fixture
def model(request, seeded):
    return tiny_model(*getattr(request, "param", ()))
