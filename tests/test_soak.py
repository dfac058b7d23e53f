from soak.run import soak


def test_a_short_storm_costs_no_row():
    assert soak(12, seed=2, day_seconds=8).is_clean
