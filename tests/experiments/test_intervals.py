"""The intervals beside the headline figures."""

from hypothesis import given
from hypothesis import strategies as st

from experiments.intervals import Contest

CONTEST = Contest("score", "task", "ours", "rival")


def runs_of(scores, seed):
    """`scores` holds ours and the rival's for each task."""
    return [
        {"task": task, "seed": seed, "arm": arm, "score": score}
        for task, pair in enumerate(scores)
        for arm, score in zip(("ours", "rival"), pair, strict=True)
    ]


def test_a_mean_has_its_interval_over_seeds_and_a_difference_has_its_over_cases():
    by_seed = (runs_of([(10 + 4 * seed, 4), (50 + 4 * seed, 34), (90 + 4 * seed, 64)], seed) for seed in range(3))
    runs = [run for own in by_seed for run in own]
    # Student's t is 4.303 for three values, whose deviation is 4 over the seeds and 10 over the gaps.
    assert "| all | 3 | 3 | 54 ± 10 | 34 ± 0 | +20 (-5 to +45) |" in CONTEST.table({"all": runs})


def test_one_seed_of_two_cases_has_no_interval():
    assert "| all | 2 | 1 | 20 | 15 | +5 |" in CONTEST.table({"all": runs_of([(10, 10), (30, 20)], 0)})


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=1, max_size=5), st.data())
def test_a_seed_that_was_stopped_halfway_changes_nothing(scores, data):
    whole = runs_of(scores, 0)
    begun = runs_of([(100, 0)] * len(scores), 1)[: data.draw(st.integers(0, len(whole) - 1))]
    assert CONTEST.table({"all": whole + begun}) == CONTEST.table({"all": whole})
