import pytest

from prefixgate.replicas import tasks


@pytest.mark.parametrize(
    ("now", "wakes_at"), [(100.0, 100.25), (100.1, 100.25), (100.249, 100.5), (100.251, 100.5)]
)
def test_periodic_jobs_wake_together_and_an_early_timer_does_not_fire_twice(
    monkeypatch, now, wakes_at
):
    monkeypatch.setattr(tasks, "monotonic", lambda: now)
    assert now + tasks.until_tick(0.25) == pytest.approx(wakes_at)
