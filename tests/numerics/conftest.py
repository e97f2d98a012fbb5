import pytest

from tests.onnx.models import ours


@pytest.fixture(params=["cpu", "builtin"])
def run(request):
    """Runs an ONNX model on each backend, and gives its outputs."""
    return lambda model, feeds: ours(model, feeds, backends=[request.param])
