"""The names of columns that mean something to us."""

import re
from collections.abc import Iterable

CHOSEN_REJECTED = ("chosen", "rejected")
A_OR_B = ("response_a", "response_b")
RESPONSE = ("response",)
RESPONSES = (*CHOSEN_REJECTED, *A_OR_B, *RESPONSE, "completion")
PLAIN = ("prompt", *RESPONSES, "choice", "rank", "probability", "annotator", "split", "system", "tools")
ON_REQUEST = ("picked", "conversation", "turn")
"""These count only where a layout or `columns` gives them, and are then held with `__` before them."""
OURS = (*PLAIN, *ON_REQUEST)
PROMPTS = ("prompt", "instruction", "question", "query", "input", "context", "text")
MAIN_AXES = ("rating", "overall", "score", "label", "helpfulness")
"""The first of these that a table has says how much a response was liked."""
NOT_AN_AXIS = re.compile(
    r"prompt|response|annotator|split|rank|probability|(.*_)?(id|index|idx|time|timestamp|date)|unnamed.*|__.*"
)
_IN_A_HEADER = re.compile(
    "|".join(OURS) + r"|(\w+_)?(prompt|response|completion|conversation|answer)(_?[a-d12])?"
    r"|winner|judge|label|rating|(user|annotator|comment|voter)_id|messages|conversations"
)


def header_names(names: Iterable[str]) -> int:
    """How many of a row's distinct cells are names that a header of ours, or of a known layout, has."""
    return sum(len(name) < 40 and _IN_A_HEADER.fullmatch(name) is not None for name in set(names))


def pair_among(names: Iterable[str]) -> dict[str, str]:
    """`response_a` and `response_b`, if two columns plainly are those, such as `answer1` and `answer2`."""
    names = set(names)
    for stem in ("response", "completion", "answer", "output", "reply", "summary", "option", "text"):
        for pattern in (f"{stem}_{{}}", f"{stem}{{}}", f"{{}}_{stem}"):
            for sides, others in (("ab", "c"), ("12", "03"), (("left", "right"), "")):
                pair = [pattern.format(side) for side in sides]
                if names >= {*pair} and names.isdisjoint(map(pattern.format, others)):
                    return dict(zip(A_OR_B, pair, strict=True))
    return {}
