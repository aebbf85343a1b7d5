"""`report.html`: one page that needs no script and no other file."""

import base64
from typing import Any

import jinja2

from hetrlhf.analysis import plots
from hetrlhf.analysis.study import Study
from hetrlhf.analysis.validation import NEWCOMER_LABELS
from hetrlhf.analysis.words import about_finding

MODELS = {
    "length": "nothing but the response's length",
    "pooled": "one reward for everyone",
    "noise": "one reward, followed more or less carefully",
    "independent": "a head each, from own labels alone",
    "shared": "the population's reward plus a personal deviation",
    "clustered": "a head for each cluster",
    "shuffled": "control: shared, with annotator ids shuffled",
}
SETTINGS = {
    "known_text": "a person's judgments of texts that others judged in training",
    "new_text": "texts that training never saw: what best-of-N and PPO score",
    "new_people": f"people who were not in training, after {NEWCOMER_LABELS} labels",
}


def render_report(results: dict[str, Any], study: Study) -> str:
    figures = {}
    if results["models"]:
        figures["models"] = plots.models_plot(results["models"], results["best"])
        figures["calibration"] = plots.calibration_plot(results["calibration"])
    if study.shared and study.shared.rank and study.clustering:
        figures["map"] = plots.annotator_map(
            study.shared.means[:-1, 1:].numpy(), study.clustering.cluster.numpy()
        )
        figures["welfare"] = plots.welfare_plot(results["diagnostics"]["welfare"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hetrlhf.analysis"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": lambda share, digits=1: f"{share:.{digits}%}", "count": "{:,}".format}
    images = {
        name: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
        for name, svg in figures.items()
    }
    page = environment.get_template("report.html")
    return page.render(
        results,
        images=images,
        descriptions=MODELS,
        settings=SETTINGS,
        sentences=about_finding(results),
        colours=plots.COLOURS,
    )
