import pytest

from hetrlhf import InputError
from hetrlhf.models.members import find_member

CLUSTERS, ANNOTATORS = ["0", "1"], {"0": 0, "1": 0, "ann": 1, "cluster:0": 1}


def test_a_name_with_one_meaning_needs_no_prefix_and_a_prefix_settles_two():
    expected = {"0": 0, "ann": 1, "cluster:1": 1, "annotator:1": 0, "cluster:0": 1}
    assert {name: find_member(name, CLUSTERS, ANNOTATORS) for name in expected} == expected
    with pytest.raises(InputError, match="write cluster:1 or annotator:1"):
        find_member("1", CLUSTERS, ANNOTATORS)


def test_a_rater_does_not_stand_for_the_last_axis():
    with pytest.raises(InputError, match="name one of the run's 2 members"):
        find_member("rater", ["accuracy", "coverage"], {"rater": -1})
