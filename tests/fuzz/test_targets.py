"""The fuzz targets without atheris: a short, seeded walk from each of their examples."""

from contextlib import suppress
from random import Random

import pytest

from tests.fuzz import kv_events, request, stream


@pytest.mark.parametrize("target", [request, stream, kv_events], ids=lambda t: t.__name__)
def test_a_parser_keeps_its_promises_on_mutated_input(target):
    rng = Random(1)
    for data in target.SEEDS * 20:
        for _ in range(4):
            target.check(data)
            with suppress(ValueError, TypeError):  # The result cannot be written in this format.
                data = target.mutate(data, rng)
        cut = rng.randrange(len(data) + 1)
        target.check(data[:cut] + rng.randbytes(1) + data[cut + 1 :])
