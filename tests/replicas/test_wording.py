import pytest

from prefixgate.replicas.wording import some


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (0, "0 GPUs"),
        (1, "1 GPU"),
        (1.0, "1 GPU"),
        (0.1 + 0.2, "0.3 GPUs"),
        (4.0, "4 GPUs"),
        (1_234_567, "1,234,567 GPUs"),
    ],
)
def test_a_noun_agrees_with_its_count(count, words):
    assert some(count, "GPU") == words
