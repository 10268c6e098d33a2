import itertools
import random

import pytest
from bounded_support import mlp

from gradhound import recompute
from gradhound._bounded.planner import CallCost, StepProfile, choose_kept
from gradhound._bounded.sizes import parse_budget


@pytest.mark.parametrize(
    ("budget", "size"), [("6GiB", 6 << 30), ("6g", 6 << 30), ("1.5 kb", 1500), ("12B", 12), (4096, 4096)]
)
def test_budgets(budget, size):
    assert parse_budget(budget) == size


@pytest.mark.parametrize("budget", ["6", "lots", "0MiB", -1, 0.3, True, None])
def test_bad_budgets(budget):
    with pytest.raises(ValueError, match="budget must be"):
        recompute(mlp(), budget)


@pytest.mark.parametrize("start", range(20))
def test_the_planner_is_close_to_the_best_of_all_subsets(start):
    rng, count = random.Random(start), 8
    calls = [CallCost(rng.randint(1, 30), rng.uniform(1, 9), range(i + 1, 2 * count - i)) for i in range(count)]
    profile = StepProfile([rng.randint(10, 40) for _ in range(2 * count + 1)], calls)
    budget = profile.floor + rng.randint(0, 80)
    subsets = (frozenset(kept) for n in range(count + 1) for kept in itertools.combinations(range(count), n))
    best = max(sum(calls[i].seconds for i in kept) for kept in subsets if profile.peak(kept) <= budget)
    kept = choose_kept(profile, budget)
    assert profile.peak(kept) <= budget
    assert sum(calls[i].seconds for i in kept) >= 0.95 * best
