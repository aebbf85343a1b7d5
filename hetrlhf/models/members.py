"""Finding a member of a run by name."""

from collections import Counter
from collections.abc import Mapping, Sequence

from hetrlhf.errors import InputError

EVERYONE = "everyone"
"""The name of a run's only member."""


def find_member(name: str | None, members: Sequence[str], annotators: Mapping[str, int]) -> int:
    """The member of this name, or the one that serves this annotator; None in a one-member run."""
    known = dict(annotators) | {member: index for index, member in enumerate(members)}
    if name is None and len(members) == 1:
        return 0
    if name is None or str(name) not in known:
        listed = ", ".join(members[:5]) + (", ..." if len(members) > 5 else "")
        given = "" if name is None else f", not {name!r}"
        raise InputError(f"name one of the run's {len(members):,} members ({listed}) or an annotator{given}")
    return known[str(name)]


def largest_member(annotators: Mapping[str, int]) -> int:
    """The member that serves most annotators; the first, in a tie or if there are none."""
    sizes = Counter(annotators.values())
    return max(sorted(sizes), key=sizes.__getitem__, default=0)
