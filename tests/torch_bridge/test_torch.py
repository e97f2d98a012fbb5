"""`torch.compile` and exported programs, against eager PyTorch."""

import logging

import numpy as np
import pytest

import nnweave
from nnweave.errors import ConfigError, ModelError, UnsupportedError

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh(caplog):
    torch.manual_seed(0)
    torch.compiler.reset()
    caplog.set_level(logging.WARNING, "nnweave.torch")
    with torch.no_grad():
        yield


@pytest.fixture
def loads(monkeypatch):
    """The sessions that the backend makes."""
    sessions, load = [], nnweave.load

    def recording(*arguments, **options):
        sessions.append(load(*arguments, **options))
        return sessions[-1]

    monkeypatch.setattr(nnweave, "load", recording)
    return sessions


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4)).eval()


def compiled(function, **options):
    return torch.compile(function, backend="nnweave", **options)


def assert_agrees(fast, plain, *inputs):
    torch.testing.assert_close(fast(*inputs), plain(*inputs), atol=1e-5, rtol=1e-4)  # float32 sums


def test_a_stream_of_shapes_compiles_twice(loads, caplog):
    module = network()
    fast = compiled(module)
    for batch, size in [(2, 8), (3, 9), (5, 12), (2, 31)]:
        assert_agrees(fast, module, torch.randn(batch, 3, size, size + 1))
    assert len(loads) == 2
    assert "stays in PyTorch" not in caplog.text


def test_changed_weights_are_noticed(loads):
    module, x = network(), torch.randn(1, 3, 8, 8)
    module[6].weight.data = torch.from_numpy(np.ones((4, 8), "f"))
    fast = compiled(module)
    changes = [
        lambda: module[6].weight.data[1].mul_(3),
        lambda: module[1].running_mean.add_(1),
        lambda: module.load_state_dict(network().state_dict()),
        module[0].weight.data_ptr,  # which could write, but does not
    ]
    for change in changes:
        assert_agrees(fast, module, x)
        assert_agrees(fast, module, x)
        change()
    assert_agrees(fast, module, x)
    assert len(loads) == 4


def test_a_write_through_numpy_is_noticed():
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast, view = compiled(module), module.bias.detach().numpy()
    for number in (1, 2):
        assert_agrees(fast, module, x)
        view[0] = number
        assert_agrees(fast, module, x)
    assert module.weight.untyped_storage().resizable()  # so it needs no checksum in each call


def test_modules_of_one_class_keep_their_own_weights(loads):
    modules, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(2, 4)
    fast = compiled(lambda module, x: module(x))
    for module in modules * 2:
        assert_agrees(fast, lambda module, x: module(x), module, x)
    assert len(loads) == 2


def test_sizes_that_the_exporter_assumes_are_checked(loads):
    def pool(x):
        return nn.functional.adaptive_avg_pool2d(x, (2, 3))

    fast = compiled(pool, dynamic=True)
    for size in [(8, 9), (12, 6), (8, 9)]:
        assert_agrees(fast, pool, torch.randn(1, 2, *size))
    assert len(loads) == 2


def test_floats_that_dynamic_makes_arguments(loads, caplog):
    module = nn.LayerNorm(4)
    fast = compiled(module, dynamic=True)
    for rows, module.eps in [(2, 0.5), (3, 0.5), (5, 2.0)]:
        assert_agrees(fast, module, torch.randn(rows, 4))
    assert (len(loads), caplog.text) == (2, "")


def test_a_buffer_that_each_call_replaces_is_not_exported_for_ever(loads, caplog):
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(2))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    fast = compiled(Accumulator())
    assert [int(fast(torch.ones(2))[0]) for _ in range(10)] == list(range(2, 22, 2))
    assert len(loads) < 6


def test_numbers_among_the_arguments_and_results():
    def function(x, count, scale):
        return x.t().repeat(count, 1) * scale, x.shape[0] + 1

    fast = compiled(function)
    for rows, count, scale in [(2, 2, 0.5), (3, 3, 1.5), (4, 2, 2.5), (5, 3, 2.5)]:
        assert_agrees(fast, function, torch.randn(rows, 3), count, scale)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: nn.functional.dropout(x, training=True), "random"),
        (lambda x: x.add_(1) * 2, "in place"),
        (lambda x: x.view(-1), "views"),
        (lambda x: torch.fft.rfft(x), "complex"),
        (lambda x: x.t().as_strided((2, 2), (1, 2)) * 2, "as_strided"),
        (lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(3)), "cannot export"),
    ],
)
def test_what_cannot_be_compiled_stays_in_pytorch(function, reason, caplog):
    seen = []
    for each in (function, compiled(function)):
        torch.manual_seed(1)
        x = torch.arange(9.0).reshape(3, 3)
        seen.append((each(x), x))
    torch.testing.assert_close(*seen)
    assert reason in caplog.text


def test_gradients_still_flow(caplog):
    module = nn.Linear(2, 1)
    with torch.enable_grad():
        compiled(module)(torch.ones(1, 2)).sum().backward()
    assert module.weight.grad.tolist() == [[1, 1]]
    assert "needs gradients" in caplog.text


def test_errors():
    fast = compiled(nn.Embedding(4, 2))
    fast(torch.tensor([1]))
    with pytest.raises(IndexError):
        fast(torch.tensor([4]))
    with pytest.raises(ConfigError, match="thread"):
        compiled(nn.Linear(2, 2), options={"thread": 1})(torch.ones(2))


def test_an_exported_program_loads_from_memory_and_from_a_file(tmp_path):
    module, x = network(), torch.randn(5, 3, 8, 8)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "m.pt2")
    for model in (program, tmp_path / "m.pt2"):
        assert_agrees(lambda x: torch.from_numpy(*nnweave.load(model).run(x).values()), module, x)  # noqa: B023
    (tmp_path / "m.pt2").rename(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="ONNX"):
        nnweave.load(tmp_path / "m.onnx")
    (tmp_path / "m.pt2").write_bytes(b"damaged")
    with pytest.raises(ModelError, match="PyTorch cannot read it"):
        nnweave.load(tmp_path / "m.pt2")
    with pytest.raises(UnsupportedError, match="in place"):
        nnweave.load(torch.export.export(module.train(), (x,)))


def test_a_program_whose_sizes_the_exporter_fixes_is_refused(tmp_path):
    x, dynamic = torch.randn(1, 2, 8, 9), [{2: torch.export.Dim("height")}]
    program = torch.export.export(nn.AdaptiveAvgPool2d((2, 3)), (x,), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "m.pt2")
    for model in (tmp_path / "m.pt2", program, program):
        with pytest.raises(UnsupportedError, match="assumes"):
            nnweave.load(model)
