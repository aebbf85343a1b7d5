"""`hetrlhf.compare`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetrlhf.analysis.attributes import read_attributes
from hetrlhf.api.opening import Precision
from hetrlhf.api.training_rows import read_preferences
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.records import Feedback
from hetrlhf.files import atomic, require_unused, write_json
from hetrlhf.models.config import NO_BACKBONE, BackboneConfig
from hetrlhf.runs.manifest import source_config
from hetrlhf.runtime.config import Pooling

if TYPE_CHECKING:
    from hetrlhf.analysis.candidates import Heads
    from hetrlhf.analysis.study import Study
    from hetrlhf.models.backbone import Backbone
    from hetrlhf.models.likelihood import Likelihood
    from hetrlhf.models.reward import RewardModel

logger = logging.getLogger(__name__)

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_BACKBONE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f\u1e00-\u1eff]{2}")  # one such letter may be a symbol
_MOST_IN_OTHER_SCRIPTS = 0.02
_SAMPLED_TEXTS = 2000


def compare(
    data: Source,
    backbone: str | Path | None = None,
    out: str | Path | None = None,
    *,
    attributes: Source | None = None,
    columns: Mapping[str, str] | None = None,
    pooling: Pooling | None = None,
    precision: Precision = "fp32",
    seed: int = 0,
    also: "Heads" = (),
    likelihood: "Likelihood | None" = None,
    features: str | Sequence[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Find out whether and how annotators disagree, and return the results.

    `out` gets them as `results.json`, with `report.html` and the run folder `best/`. Test rows are neither
    encoded nor used. `attributes` is a table with an `annotator` column; the report shows how each cluster
    is made up by its other columns. The default `backbone` is a small sentence encoder that knows the
    table's script. `also` puts further heads on the same folds: lore, pal, vpl or your own classes, in a
    list or by name. `likelihood` replaces Bradley-Terry's in every model. `template_options` are variables
    for the chat template of a causal backbone.

    A reward checkpoint as the `backbone` is the row `existing`, and the other models depart from its score.
    `features` names the table's own numbers or vectors; with the backbone `none`, no model loads.
    """
    if out is not None:
        require_unused(out)
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed is a whole number from 0 to 2 ** 32 - 1, not {seed}")
    config = BackboneConfig(frozen=1, pooling=pooling, template_options=dict(template_options or {}))
    feedback = read_preferences(data, columns, "compare", features)
    config = replace(config, name=str(backbone or default_backbone(feedback)))
    config.require_something_to_read(feedback)
    about = None if attributes is None else read_attributes(attributes, feedback.annotators, columns)
    from hetrlhf.analysis.candidates import Extras, named_heads
    from hetrlhf.analysis.findings import findings
    from hetrlhf.analysis.report import render_report
    from hetrlhf.analysis.study import run_study
    from hetrlhf.analysis.words import in_words
    from hetrlhf.runs.folder import save

    extras = Extras(named_heads(also), likelihood)
    if config.name != NO_BACKBONE:
        logger.info(f"Reading the texts with {config.name}.")
    encoder = frozen_backbone(config, feedback, precision)
    notes = [*feedback.notes, *(about.notes if about else ())]
    representation = encoder.represent(feedback, notes.append)
    for note in notes:
        logger.info(note)
    study = run_study(
        representation, feedback, seed, encoder.text.unknown_share(_sample(feedback.responses)), extras
    )
    results = study.results() | {"data": feedback.source, "backbone": config.name, "seed": seed}
    results |= {"features": list(feedback.features)} if feedback.features else {}
    results |= findings(study, about) | {"notes": notes}
    results = {"verdict": in_words(results)} | results
    if out is not None:
        with atomic(out) as folder:
            save(_best_model(encoder, study), folder / "best")
            write_json(folder / "results.json", results)
            (folder / "report.html").write_text(render_report(results, study), encoding="utf-8")
    return results


def default_backbone(feedback: Feedback) -> str:
    """The English encoder is twice as fast, but reads other scripts as unknown tokens or letter by letter."""
    prompts = [
        p if isinstance(p, str) else " ".join(text for _, text in p) for p in _sample(feedback.prompts)
    ]
    for texts in (prompts, _sample(feedback.responses)):
        if sum(bool(_OTHER_SCRIPT.search(text)) for text in texts) > _MOST_IN_OTHER_SCRIPTS * len(texts):
            return MULTILINGUAL_BACKBONE
    return DEFAULT_BACKBONE


def _sample(texts: list[Any]) -> list[Any]:
    return texts[:: len(texts) // _SAMPLED_TEXTS + 1]


def frozen_backbone(config: BackboneConfig, feedback: Feedback, precision: Precision) -> "Backbone":
    from hetrlhf.models.backbone import open_backbone
    from hetrlhf.runtime.devices import chosen_device, working_on

    with working_on(chosen_device()):
        return open_backbone(source_config(config, for_reward=True)).fit_columns(feedback).place(precision)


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
