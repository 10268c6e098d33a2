"""What becomes of an edit when the source cannot be read."""

from types import SimpleNamespace

import pytest

from gradhound._fix import rest_of_run
from gradhound._fix.dataflow.cut import Cut
from gradhound._fix.dataflow.things import TooLarge


@pytest.mark.parametrize(
    ("error", "ran_to_its_end", "is_doubted"),
    [
        (KeyError("bug"), True, True),
        (KeyError("bug"), False, True),
        (TooLarge(), True, False),
        (TooLarge(), False, True),
    ],
)
def test_only_a_large_source_after_a_whole_run_leaves_no_doubt(error, ran_to_its_end, is_doubted, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(rest_of_run, "_program", fail)
    candidate, proof = SimpleNamespace(takes_away=Cut()), SimpleNamespace(is_whole=ran_to_its_end)
    assert bool(rest_of_run.doubt(candidate, None, None, None, proof)) == is_doubted
