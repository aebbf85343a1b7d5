"""`report.html`: one page that needs no script and no other file."""

from typing import Any

import jinja2

from hetrlhf.analysis import plots
from hetrlhf.analysis.study import Study
from hetrlhf.analysis.validation import NEWCOMER_LABELS
from hetrlhf.analysis.words import HABITS, about_finding

MODELS = {
    "length": "nothing but the response's length",
    "existing": "the backbone's own reward, with nothing learned",
    "pooled": "one reward for everyone",
    "noise": "one reward, followed more or less carefully",
    "independent": "a head each, from own labels alone",
    "shared": "the population's reward plus a personal deviation",
    "clustered": "a head for each cluster",
    "shuffled": "control: shared, with annotator ids shuffled",
}
RATING_MODELS = {
    "noise": "one reward, with each rater's own offset, scale and noise",
    "shared": "that, and a personal deviation",
}
SETTINGS = {
    "known_text": "a person's judgments of texts that others judged in training",
    "new_text": "texts that training never saw: what best-of-N and PPO score",
    "new_people": f"people who were not in training, after {NEWCOMER_LABELS} labels",
}


def render_report(results: dict[str, Any], study: Study) -> str:
    images = {}
    if results["models"]:
        images["models"] = plots.models_plot(results["models"], results["best"])
        images["calibration"] = plots.calibration_plot(results["calibration"])
    if study.shared and study.shared.rank and study.clustering:
        deviations = study.shared.means[:-1, 1:].numpy()
        images["map"] = plots.annotator_map(deviations, study.clustering.cluster.numpy())
        if "diagnostics" in results:
            images["welfare"] = plots.welfare_plot(results["diagnostics"]["welfare"])
    loader = jinja2.PackageLoader("hetrlhf.analysis")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"percent": lambda share, digits=1: f"{share:.{digits}%}", "count": "{:,}".format}
    descriptions = MODELS | (RATING_MODELS if "rated" in results else {})
    words = {"descriptions": descriptions, "settings": SETTINGS, "sentences": about_finding(results)}
    words["habit_names"] = HABITS
    page = environment.get_template("report.html")
    return page.render(results | words, images=images, colours=plots.COLOURS)
