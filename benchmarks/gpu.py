"""Times models at batch 1 on one NVIDIA GPU, in the opencl backend and in PyTorch's eager mode.

Both compute in float32 and go from host arrays to host arrays. PyTorch keeps its defaults, which
let convolutions round to TF32, and cuDNN picks its fastest algorithms. The models have seeded
weights. It needs torch, torchvision and transformers. The last column is the host's time to queue
one kernel.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers

import nnweave
from benchmarks import timing

TOLERANCE = 1e-4
"""Of the distance from PyTorch's result on the processor, relative to its length."""


class Encoder(torch.nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        config = transformers.BertConfig(
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=12,
            intermediate_size=4 * width,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, tokens):
        return self.bert(tokens).last_hidden_state


def image():
    return torch.randn(1, 3, 224, 224)


def tokens():
    return torch.randint(30_000, (1, 128))


MODELS = {
    "ResNet-18": (torchvision.models.resnet18, image),
    "ResNet-50": (torchvision.models.resnet50, image),
    "MobileNetV2": (torchvision.models.mobilenet_v2, image),
    "EfficientNet-B0": (torchvision.models.efficientnet_b0, image),
    "MiniLM-L6, 128 tokens": (lambda: Encoder(384, 6), tokens),
    "BERT-base, 128 tokens": (lambda: Encoder(768, 12), tokens),
}


def exported(name, path):
    """The model, with batch norms that have seen data so that its results are not near zero."""
    build, sample = MODELS[name]
    torch.manual_seed(0)
    model = build()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model(torch.cat([sample() for _ in range(4)]))
    torch.onnx.export(model.eval(), (sample(),), path, dynamo=False)
    return model


def seconds_to_queue_a_kernel(session, sample):
    from nnweave_opencl.runtime import workload

    enqueue, times = workload.enqueue, []

    def timed(*arguments):
        start, (event, count) = time.perf_counter(), enqueue(*arguments)
        times.append((time.perf_counter() - start) / count)
        return event, count

    workload.enqueue = timed
    for _ in range(50):
        session.run(sample)
    workload.enqueue = enqueue
    return np.median(times)


def measure(name, path, rounds, tune):
    model, samples = exported(name, path), [MODELS[name][1]().numpy() for _ in range(4)]
    options = {"backends": ["opencl"], "backend_options": {"opencl": {"tune": tune}}}
    with nnweave.load(path, strict=True, **options) as session:
        (found,), expected = session.run(samples[0]).values(), model(torch.tensor(samples[0]))
        error = np.linalg.norm(found - expected.numpy()) / np.linalg.norm(expected)
        assert error < TOLERANCE, f"{name} is off by {error}"
        model.cuda()
        runs = {"nnweave": session.run, "torch": lambda x: model(torch.from_numpy(x).cuda()).cpu()}
        ours, theirs = timing.best_rounds(runs, samples, rounds).values()
        queueing = seconds_to_queue_a_kernel(session, samples[0])
    times = (f"{seconds * 1e6:,.0f}" for seconds in (ours, theirs))
    return [name, *times, f"{theirs / ours:.2f}", f"{queueing * 1e6:.1f}"]


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    names = [name for name in MODELS if any(word in name for word in arguments.words or [""])]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        rows = [
            measure(name, Path(folder, f"{number}.onnx"), arguments.rounds, arguments.tune)
            for number, name in enumerate(names)
        ]
    header = ["Model", "opencl (µs)", "PyTorch (µs)", "Ratio", "Host, for each kernel (µs)"]
    print(timing.markdown_table(header, rows))
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
