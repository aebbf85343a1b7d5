import shutil
import sqlite3

import pytest
import torch

from hetrlhf.feedback.read import read_feedback
from hetrlhf.models.backbone import Backbone, BackboneConfig
from hetrlhf.runtime import tokens
from hetrlhf.runtime.cache import StateCache
from hetrlhf.runtime.passes import Passes
from tests import tiny

ROW = {"prompt": [{"role": "user", "content": "Plan a trip."}], "response": " Take the train."}
KEY, OTHER = (b"a", b"b"), (b"ab", b"")


@pytest.mark.parametrize("frozen", [0.5, 1])
@pytest.mark.parametrize(
    "change", ["nothing", "moved", "weights", "text", "template", "length", "precision", "tokenizer", "code"]
)
def test_any_change_misses_the_cache(tiny_model, empty_cache, tmp_path, monkeypatch, frozen, change):
    Backbone(BackboneConfig(tiny_model(), frozen)).represent(read_feedback([ROW]))
    folder = shutil.copytree(tiny_model(), tmp_path / "moved") if change == "moved" else tiny_model()
    if change == "weights":
        folder = tiny_model(seed=1)
    backbone = Backbone(BackboneConfig(str(folder), frozen, max_length=12 if change == "length" else 1024))
    if change == "template":
        backbone.text.tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(": ", " says ")
    if change == "precision":
        backbone.compute_in(torch.bfloat16)
    if change == "tokenizer":
        backbone.text.tokenizer.add_tokens(["train."])
        backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % 600)
    if change == "code":
        monkeypatch.setattr(tokens.TextEncoder, "_turn", lambda _, finished: finished)
    ran = []
    backbone.model.layers[0].mlp.register_forward_hook(lambda *_: ran.append(True))
    backbone.represent(read_feedback([ROW | {"response": " Walk."} if change == "text" else ROW]))
    assert bool(ran) == (change not in ("nothing", "moved"))


def test_training_the_top_layers_keeps_the_trunk_cached(tiny_model, empty_cache, monkeypatch):
    Backbone(BackboneConfig(tiny_model(), 0.5)).represent(read_feedback([ROW]))
    adapted = Backbone(BackboneConfig(tiny_model(), 0.5))
    adapted.model.layers[2].mlp.up_proj.weight.data += 1
    monkeypatch.setattr(Passes, "trunk", lambda *_: pytest.fail("the frozen layers ran again"))
    assert adapted.represent(read_feedback([ROW])).features.isfinite().all()


def test_a_missing_or_damaged_entry_is_a_miss_and_never_zeros(empty_cache):
    cache = StateCache("trunk", torch.float32, 1e9)
    cache.put({KEY: torch.ones(3)})
    assert {key: value.tolist() for key, value in cache.get([KEY, OTHER]).items()} == {KEY: [1, 1, 1]}
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE states SET data = zeroblob(12)")
    assert cache.get([KEY]) == {}
    cache.path.write_bytes(b"rubbish" * 1000)
    assert cache.get([KEY]) == {}
    cache.put({KEY: torch.ones(3)})
    assert KEY in cache.get([KEY])


def test_the_budget_evicts_other_trunks_and_then_stops_writing(empty_cache):
    old, new = (StateCache(name, torch.float32, 3e6) for name in ("old", "new"))
    two_megabytes = torch.ones(500_000)
    old.put({KEY: two_megabytes})
    new.put({KEY: two_megabytes})
    new.put({OTHER: two_megabytes})
    assert (list(old.get([KEY])), list(new.get([KEY, OTHER]))) == ([], [KEY])
    assert sum(path.stat().st_size for path in empty_cache.rglob("*.sqlite")) <= 3e6
