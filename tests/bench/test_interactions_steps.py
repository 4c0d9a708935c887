from bench.suites import interactions
from bench.timing import check_agreement


def test_every_row_trains_the_same_network(monkeypatch):
    monkeypatch.setattr(interactions, "FRAMES", 3)
    monkeypatch.setattr(interactions, "SIDE", 96)
    first, *others = interactions.STEPS
    expected = interactions.build(first, 2, "cpu")()
    assert len(expected) == 4
    for step in others:
        check_agreement(interactions.build(step, 2, "cpu")(), expected, 1e-3, step, first)
