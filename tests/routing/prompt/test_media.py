import pytest

from prefixgate.routing.prompt.media import media_digest, modality

URL = "data:image/png;base64,AAAA"


def test_a_digest_follows_the_payload_and_not_its_spelling():
    spellings = [
        {"type": "image_url", "image_url": {"url": URL}},
        {"image_url": {"detail": "low", "url": URL}, "type": "image_url"},
        {"image_url": URL},
        {"type": "input_image", "image_url": URL, "cache_control": {"type": "ephemeral"}},
    ]
    assert set(map(modality, spellings)) == {"image"}
    assert len(set(map(media_digest, spellings))) == 1
    assert media_digest({"image_url": URL + "B"}) != media_digest(spellings[0])


def test_key_order_does_not_matter_but_the_border_between_values_does():
    digest = media_digest({"input_audio": {"data": "ab", "format": "c"}})
    assert media_digest({"input_audio": {"format": "c", "data": "ab"}}) == digest
    assert media_digest({"input_audio": {"data": "a", "format": "bc"}}) != digest


def test_a_uuid_stands_for_the_payload():
    digest = media_digest({"image_url": URL, "uuid": "cat"})
    assert media_digest({"image_url": None, "uuid": "cat"}) == digest
    assert media_digest({"image_url": None, "uuid": "dog"}) != digest


def test_odd_payloads_have_digests_too():
    deep = "\ud83e"
    for _ in range(5000):
        deep = [deep]
    assert len(media_digest({"image_url": {"url": deep, "size": 1.5}})) == 16


@pytest.mark.parametrize("part", [{"type": "text", "text": URL}, {"type": ["image"]}, {}])
def test_other_parts_are_not_media(part):
    assert modality(part) is None
