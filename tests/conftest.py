import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HETRLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_logger(monkeypatch):
    """A command run in this process points the logger at a stream that closes when its test ends."""
    logger = logging.getLogger("hetrlhf")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HETRLHF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real feedback data is not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(architecture, **config) is the folder of a small random model with a tokenizer."""
    made = {}

    def folder(architecture="llama", **config):
        key = repr((architecture, config))
        if key not in made:
            made[key] = str(tiny.build(tmp_path_factory.mktemp(architecture), architecture, **config))
        return made[key]

    return folder
