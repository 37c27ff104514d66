import pytest

from tests.server import serving


@pytest.fixture(scope="module")
def server(int8_bundle):
    with serving(int8_bundle, "--max-upload-mb", 3, "--max-queue", 16, "--max-videos", 2) as started:
        yield started
