import zlib

import pytest


@pytest.fixture(autouse=True)
def own_random_numbers(request):
    """A test's data does not depend on which tests ran before it."""
    from tests.tflite import harness  # it imports LiteRT, without which these tests are skipped

    harness.reseed(zlib.crc32(request.node.name.encode()))
