"""Finding a member of a run by name."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hetrlhf.errors import InputError

EVERYONE = "everyone"
"""The name of a run's only member."""


def find_member(name: str | None, members: Sequence[str], annotators: Mapping[str, int]) -> int:
    """The member of this name, or the one that serves this annotator; None in a one-member run.

    Where a cluster and another cluster's annotator share a name, `cluster:1` and `annotator:1` say which.
    """
    if name is None and len(members) == 1:
        return 0
    own = {member: index for index, member in enumerate(members)}
    served = {annotator: index for annotator, index in annotators.items() if index >= 0}  # no axis serves one
    written = "" if name is None else str(name)
    if found := {known[written] for known in (own, served) if written in known}:
        if len(found) == 1:
            return found.pop()
        raise InputError(
            f"{written!r} is both a cluster and an annotator in cluster {members[served[written]]}; "
            f"write cluster:{written} or annotator:{written}"
        )
    if f"cluster:{written}" in own:  # of a steerable policy, whose other members are people
        return own[f"cluster:{written}"]
    kind, _, rest = written.partition(":")
    if rest in (known := {"cluster": own, "annotator": served}.get(kind, {})):
        return known[rest]
    listed = ", ".join(members[:5]) + (", ..." if len(members) > 5 else "")
    given = "" if name is None else f", not {name!r}"
    raise InputError(f"name one of the run's {len(members):,} members ({listed}) or an annotator{given}")


def require_exact_ids(names: Iterable[str], known: Mapping[str, int]) -> None:
    """Refuse an id that is a known one but for its case or spacing: it may be a slip, or another person."""
    if strangers := [name for name in names if name not in known]:
        folded = {_folded(name): name for name in known}
        for name in strangers:
            if _folded(name) in folded:
                raise InputError(
                    f"the run knows the annotator {folded[_folded(name)]!r}, and not {name!r}; write the "
                    "id as it was in training, or give a new person an id that differs by more"
                )


def largest_member(annotators: Mapping[str, int]) -> int:
    """The member that serves most annotators; the first, in a tie or if there are none."""
    sizes = Counter(annotators.values())
    return max(sorted(sizes), key=sizes.__getitem__, default=0)


def default_member(members: Sequence[str], annotators: Mapping[str, int]) -> int:
    """A stranger's policy: the one for everyone if there is one, or else the `largest_member`."""
    return len(members) - 1 if members[-1] == EVERYONE else largest_member(annotators)


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
