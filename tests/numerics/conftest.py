import pytest


@pytest.fixture(params=["cpu", "builtin"])
def run(request):
    """Runs an ONNX model on each backend, and gives its outputs."""
    from tests.onnx.models import ours  # it imports ONNX Runtime, which may be absent

    return lambda model, feeds: ours(model, feeds, backends=[request.param])
