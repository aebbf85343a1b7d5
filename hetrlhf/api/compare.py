"""`hetrlhf.compare`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.analysis.attributes import read_attributes
from hetrlhf.api.encoders import backbone_names, default_backbone, frozen_backbone, in_time, sampled
from hetrlhf.api.opening import Precision
from hetrlhf.api.training_rows import read_preferences
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.ratings import require_variation
from hetrlhf.files import atomic, require_unused, write_json
from hetrlhf.models.config import DEPTHS, BackboneConfig
from hetrlhf.runtime.config import Pooling

if TYPE_CHECKING:
    from hetrlhf.analysis.candidates import Heads
    from hetrlhf.analysis.study import Study
    from hetrlhf.models.backbone import Backbone
    from hetrlhf.models.likelihood import Likelihood
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)


def compare(
    data: Source,
    backbone: str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
    *,
    attributes: Source | None = None,
    columns: Mapping[str, str] | None = None,
    pooling: Pooling | None = None,
    precision: Precision = "auto",
    seed: int = 0,
    also: "Heads" = (),
    likelihood: "Likelihood | None" = None,
    features: str | Sequence[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Find out whether and how annotators disagree, and return the results.

    `out` gets them as `results.json`, with `report.html` and the run folder `best/`. Test rows are neither
    encoded nor used. `attributes` is a table with an `annotator` column. The report shows how each cluster
    is made up by its other columns, and `best/` learns where newcomers with those attributes start. The
    default `backbone` is a sentence encoder that suits the table's script and size; several are read
    together. `also` puts further heads on the same folds: lore, pal, vpl or your own classes, in a list or
    by name. `likelihood` replaces Bradley-Terry's for comparisons in every model. `template_options` are
    variables for the chat template of a causal backbone.

    A reward checkpoint as the `backbone` is the row `existing`, and the other models depart from its score.
    `features` names the table's own numbers or vectors; with the backbone `none`, no model loads.
    """
    if out is not None:
        require_unused(out)
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed is a whole number from 0 to 2 ** 32 - 1, not {seed}")
    config = BackboneConfig(
        frozen=1, pooling=pooling, depths=DEPTHS, template_options=dict(template_options or {})
    )
    feedback = read_preferences(data, columns, "compare", features)
    require_variation(feedback)
    first, *others = backbone_names(backbone) or [default_backbone(feedback)]
    config = replace(config, name=first, also=others)
    config.require_something_to_read(feedback)
    about = None if attributes is None else read_attributes(attributes, feedback.annotators, columns)
    from hetrlhf.analysis.candidates import Extras, named_heads
    from hetrlhf.analysis.findings import findings
    from hetrlhf.analysis.report import render_report
    from hetrlhf.analysis.study import expected_seconds, run_study
    from hetrlhf.analysis.words import in_words
    from hetrlhf.models.bayesian import BayesianHead
    from hetrlhf.runs.folder import save

    extras = Extras(named_heads(also), likelihood)
    encoder = frozen_backbone(config, feedback, precision)
    notes = [*feedback.notes, *(about.notes if about else ())]
    representation = encoder.represent(feedback, notes.append)
    for note in notes:
        logger.info(note)
    logger.info(f"Fitting and testing the models takes roughly {in_time(expected_seconds(feedback))}.")
    study = run_study(
        representation, feedback, seed, encoder.text.unknown_share(sampled(feedback.responses)), extras
    )
    results = study.results() | {"data": feedback.source, "backbone": config.name, "seed": seed}
    results |= {"features": list(feedback.features)} if feedback.features else {}
    results |= {"other_backbones": others} if others else {}
    if about and isinstance(study.best, BayesianHead) and study.verdict.best == "shared":
        study = replace(study, best=study.best.with_lookalikes(about.columns))
    model = _best_model(encoder, study) if about or out is not None else None
    results |= {"useful_attributes": model.attributes} if about and model else {}
    results |= findings(study, about) | {"notes": notes}
    results = {"verdict": in_words(results)} | results
    if model and out is not None:
        with atomic(out) as folder:
            save(model, folder / "best")
            write_json(folder / "results.json", results)
            (folder / "report.html").write_text(render_report(results, study), encoding="utf-8")
    return results


def _best_model(backbone: "Backbone", study: "Study") -> "RewardModel":
    from hetrlhf.models.reward import RewardModel

    names, clusters = study.feedback.annotators, study.clusters_by_name()
    if study.verdict.best == "pooled":
        model = RewardModel.pooled(backbone, study.best, names)
    elif study.verdict.best == "clustered":
        model = RewardModel.clustered(backbone, study.best, clusters)
    else:
        model = RewardModel.personal(backbone, study.best, names, clusters or None)
    model.summarise(study.representation, study.feedback)
    return model
