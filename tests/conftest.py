import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
_TURNS = {"tests": -1, "modules": -1} | dict.fromkeys(
    ("convex", "data", "feedback", "functional", "metrics"), 1
)


def pytest_collection_modifyitems(items):
    """Folders of slow files go first and those of quick ones last, so that the workers finish together."""
    items.sort(key=lambda item: _TURNS.get(item.path.parent.name, 0))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HETRLHF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_logger(monkeypatch):
    """A command run in this process points the logger at a stream that closes when its test ends."""
    logger = logging.getLogger("hetrlhf")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture(scope="module", autouse=True)
def _short_chains(request):
    """Sampling is most of `compare`'s time. The installation test runs its chains at their full length."""
    with pytest.MonkeyPatch.context() as patch:
        if marker := request.node.get_closest_marker("short_chains"):
            steps = {"fold": 150, "final": 300} | marker.kwargs
            patch.setattr("hetrlhf.analysis.validation._FOLD_STEPS", steps["fold"])
            patch.setattr("hetrlhf.analysis.study._FINAL_STEPS", (steps["final"],) * 2)
            if "most" in steps:  # for every chain, `fit`'s too
                from hetrlhf.models.bayesian import fit

                def sample(target, start, asked, *rest, whole=fit.sample):
                    return whole(target, start, min(asked, steps["most"]), *rest)

                patch.setattr(fit, "sample", sample)
        yield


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
