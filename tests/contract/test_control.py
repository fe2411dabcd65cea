"""Pause, sleep and weight versions. Each test leaves the engine running."""

import pytest

from tests.support.texts import prose


@pytest.fixture
def post(engine):
    def call(path, **body):
        return engine.post(path, json=body or None).raise_for_status()

    yield call
    call("/wake_up")
    call("/resume")
    call("/update_weight_version", new_version="default")
