"""Simulated people whose region mostly decides their taste, and whose age decides how harsh they are."""

import numpy as np
import pytest
import torch

import hetrlhf
from hetrlhf import InputError
from hetrlhf.models.bayesian.lookalikes import Lookalikes

pytestmark = pytest.mark.short_chains(fold=60, final=400)


def person(who):
    return {
        "annotator": f"p{who}",
        "region": "north" if who % 2 else "south",
        "age": 20 + who % 40,
        "name": f"Person {who}",
    }


def rated(people, each, seed=0):
    generator, rows, truth = np.random.default_rng(seed), [], []
    for who in people:
        for at, (depth, tone) in enumerate(generator.normal(size=(each, 2)).tolist()):
            truth.append(50 + 5 * depth + 8 * tone * (-1) ** who + 10 * (who % 40 >= 20))
            texts = {
                "prompt": f"Question {seed}-{who}-{at}",
                "response": "An answer.",
                "annotator": f"p{who}",
            }
            rows.append(texts | {"depth": depth, "tone": tone, "rating": truth[-1] + generator.normal(0, 4)})
    return rows, np.array(truth)


def unexplained(run, rows, truth, **options):
    return (
        np.square([row["axes"]["rating"] for row in hetrlhf.score(run, rows, **options)] - truth).mean()
        / truth.var()
    )


def test_a_newcomer_starts_near_people_like_them(tmp_path, monkeypatch):
    monkeypatch.setattr("hetrlhf.analysis.validation.FOLDS", 2)
    people, run = list(map(person, range(80))), tmp_path / "out/best"
    results = hetrlhf.compare(
        rated(range(40), 12)[0], "none", run.parent, attributes=people, features="depth,tone"
    )
    assert results["useful_attributes"] == ["region", "age"]
    assert "Person" not in (run / "model/model.json").read_text()
    new, known = rated(range(40, 80, 3), 8, 1), rated(range(4), 2, 1)[0]
    assert unexplained(run, *new, attributes=people) < 0.2 < 0.6 < unexplained(run, *new)
    assert hetrlhf.score(run, known, attributes=people) == hetrlhf.score(run, known)
    first = rated(range(40, 80, 3), 1, 2)[0]
    informed, uninformed = (hetrlhf.adapt(run, first, attributes=own) for own in (people, None))
    assert unexplained(informed, *new) < 0.5 * unexplained(uninformed, *new)
    with pytest.raises(InputError, match="missing column 'region'"):
        hetrlhf.score(run, known, attributes=[{"annotator": "p0", "age": 3}])


def test_attributes_that_say_nothing_are_not_kept():
    generator = torch.Generator().manual_seed(0)
    people = {
        f"lot {at}": list(map(str, torch.randint(2 + at, (200,), generator=generator).tolist()))
        for at in range(12)
    }
    means = torch.randn(200, 8, generator=generator) * 0.7**0.5
    people["one of four"] = [
        "rare" if mean > 0 else None for mean in means[:, 0] - means[:, 0].topk(5).values[-1]
    ]
    assert not Lookalikes.fit(people, means, torch.full_like(means, 0.3), torch.ones(8)).groups
