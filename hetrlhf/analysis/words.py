"""`compare`'s results in plain words."""

from typing import Any

from hetrlhf.analysis.reversals import MINORITY
from hetrlhf.analysis.validation import NEWCOMER_LABELS
from hetrlhf.analysis.verdict import FEWEST_TO_TEST, MOST_TIMES
from hetrlhf.models.representation import EXISTING

_MOST_NAMES = 5
_CLEAR_LEAD = 0.15
_WORTH_FINDING = f"a dissenting {MINORITY:.0%} of the annotators"
_CANNOT_TELL = {
    "one_annotator": [
        "Cannot tell: fewer than two annotators are named.",
        "Disagreement needs an `annotator` column with at least two people in it. If yours has another name, "
        "pass `--columns annotator=NAME`.",
    ],
    "single_labels": [
        "Cannot tell: annotators have a single label each.",
        "One label cannot show whether a person differs from the rest or slipped. Collect 20 or more each.",
    ],
    "too_few_rows": [
        "Cannot tell: there are too few rows.",
        f"The test needs {FEWEST_TO_TEST} comparisons that can be held out while their annotators keep "
        "labels of other texts to learn from. Collect about 25 comparisons of varied texts from each person.",
    ],
    "unreadable": [
        "Cannot tell: the backbone cannot read these responses.",
        "Many of their tokens are unknown to it, or it gives both responses of a pair the same features. "
        "More labels would not help. Pass a `--backbone` that knows their script and sees how they differ.",
    ],
    "prompts": [
        "Cannot tell: annotators were given different prompts.",
        "Nothing shows that people with comparable prompts disagree, but between the others a difference of "
        "taste looks just like a difference of topic. Give everyone about 25 comparisons from one pool.",
    ],
    "sides": [
        "Cannot tell: the same kind of response is nearly always on the same side.",
        "Liking that kind then looks just like favouring that side. Collect about 25 comparisons from each "
        "person with the two responses in random order.",
    ],
    "borderline": [
        "Cannot tell yet: there is a hint that your annotators disagree, but chance could explain it.",
    ],
    "unpredictable": [
        "Cannot tell: no model predicts these labels much better than a coin.",
        "They may be mostly noise, or turn on something that the backbone does not see; try a stronger one.",
    ],
    "few_labels": [
        "Cannot tell yet: there are too few labels.",
        f"Nothing shows disagreement, but {_WORTH_FINDING} could have gone unnoticed.",
    ],
}
HABITS = {
    "harsh": "Harsher than the rest",
    "lenient": "More lenient",
    "narrow": "Using little of the scale",
    "wide": "Using much more of the scale",
    "noisy": "Noisier",
}
_SETTINGS = {
    "known_text": "On texts seen in training",
    "new_text": "On new text",
    "new_people": f"For new people after {NEWCOMER_LABELS} labels",
}


def in_words(results: dict[str, Any]) -> list[str]:
    """A headline, then sentences that back it."""
    sentences = about_finding(results) + _about_accuracy(results["accuracy"])
    if useful := results.get("useful_attributes"):
        sentences.append(
            f"On held-out people, these attributes say where a newcomer starts: {_listed(useful)}."
        )
    elif useful is not None:
        sentences.append("No attribute clearly says where a newcomer starts, so the run keeps none.")
    return sentences


def about_finding(results: dict[str, Any]) -> list[str]:
    finding, random = results["finding"], results.get("look_random")
    if finding == "disagree":
        sentences = [
            "Your annotators disagree systematically.",
            *_about_clusters(results),
            *_about_scores(results),
        ]
        if not any(own and own.get("gain", {}).get("low", 0) > 0 for own in results["accuracy"].values()):
            sentences.append("How much accuracy a personal model gains is not yet clear.")
    elif finding in ("agree", "noisy"):
        headline = "No sign that your annotators disagree systematically."
        if finding == "noisy":
            headline = "Your annotators differ in how reliable they are, but show no systematic disagreement."
        sentences = [headline, f"There are enough labels that {_WORTH_FINDING} would very likely have shown."]
    else:
        sentences = list(_CANNOT_TELL[results["unclear_because"] or finding])
    if minority := results.get("minority"):
        lead = "Most clearly opposed to the majority" if finding == "disagree" else "Possibly a minority"
        sentences.append(f"{lead}: {_names(minority)}.")
    if more := results["more_labels"]:
        labels = "ratings" if "rated" in results else "comparisons"
        sentences.append(f"About {more:,} more {labels} from the same people should settle it.")
    elif results["unclear_because"] == "few_labels":
        sentences.append(f"Even {MOST_TIMES} times as many from each person might not settle it.")
    if leaners := results.get("side_leaners"):
        sentences.append(f"Leaning to one side, whatever is shown there: {_names(leaners)}.")
    if finding == "noisy" and random:
        sentences.append(f"Answering as if at random: {_names(random)}.")
    if habits := results.get("habits"):
        sentences.append("Some raters use the scale in their own way, which does not count as disagreement.")
        sentences += [f"{HABITS[name]}: {_listed(ids)}." for name, ids in habits.items()]
    return sentences


def _about_clusters(results: dict[str, Any]) -> list[str]:
    clusters = results["clusters"]
    if clusters == results["annotators"]:
        return [f"No two of the {clusters} are alike enough to share a cluster."]
    if results["camps"]:
        return [f"They fall into {clusters} clusters, which predict about as well as a head for each person."]
    return [
        f"They differ by degrees rather than in camps: {clusters} clusters summarise them, but a head for "
        "each person predicts better."
    ]


def _about_scores(results: dict[str, Any]) -> list[str]:
    """For each cluster, the named score that tells its choices best, if any does well."""
    sentences = []
    for cluster in range(len(results.get("cluster_sizes", ()))):
        shares = {name: own["clusters"][cluster] for name, own in results.get("scores", {}).items()}
        leads = {name: abs(share - 0.5) for name, share in shares.items() if share is not None}
        if leads and leads[name := max(leads, key=leads.__getitem__)] >= _CLEAR_LEAD:
            side = "higher" if shares[name] > 0.5 else "lower"
            score = "existing reward" if name == EXISTING else repr(name)
            sentences.append(
                f"Cluster {cluster} chooses the {side} {score} {0.5 + leads[name]:.0%} of the time."
            )
    return sentences


def _about_accuracy(accuracy: dict[str, Any]) -> list[str]:
    sentences = []
    for name, own in accuracy.items():
        if own and "gain" in own:
            gain = {part: 100 * value for part, value in own["gain"].items()}
            sentences.append(
                f"{_SETTINGS[name]}, a personal model predicts {own['personal']:.1%} of held-out "
                f"comparisons and a pooled one {own['pooled']:.1%} ({gain['mean']:+.1f} points; 95% interval "
                f"{gain['low']:+.1f} to {gain['high']:+.1f})."
            )
        elif own:
            sentences.append(
                f"{_SETTINGS[name]}, a pooled model predicts {own['pooled']:.1%} of held-out comparisons."
            )
        if own and EXISTING in own:
            sentences[-1] += f" The existing reward predicts {own[EXISTING]:.1%}."
        if own and (explained := own.get("r_squared")):
            sentences[-1] += (
                f" R squared of the ratings is {explained.get('shared', explained['pooled']):.1%}."
            )
    if sentences and not accuracy["new_text"]:
        sentences.append(
            "The table has too few texts to measure accuracy on new text, which may be far lower."
        )
    return sentences


def _names(people: list[dict[str, Any]]) -> str:
    return _listed([row["annotator"] for row in people])


def _listed(people: list[str]) -> str:
    ids = (name[:40] for name in people[:_MOST_NAMES])
    names = ", ".join(name if name.isprintable() else repr(name) for name in ids)
    return names + (f" and {len(people) - _MOST_NAMES:,} more" if len(people) > _MOST_NAMES else "")
