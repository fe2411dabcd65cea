import pytest

from tests.routing.scheduling.support import as_text, as_tokens


@pytest.fixture(params=[as_text, as_tokens])
def hashed(request):
    return request.param
