"""`torch.compile` with nnweave, against eager PyTorch and Inductor, at batch 1 in float32.

python -m benchmarks.torch_compile [THREADS]    (needs torch, onnxscript and transformers)
"""

import statistics
import sys
import time

import torch
import transformers

ROUNDS = 20
IMAGE, TOKENS = torch.randn(1, 3, 224, 224), torch.randint(1000, 30000, (1, 128))
VIT_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
MODELS = {
    "ResNet-50": (transformers.ResNetConfig(), IMAGE),
    "MobileNetV2": (transformers.MobileNetV2Config(initializer_range=0.2), IMAGE),
    "ViT-small": (transformers.ViTConfig(**VIT_SMALL), IMAGE),
    "DistilBERT": (transformers.DistilBertConfig(), TOKENS),
}


def seconds(function, x):
    start = time.perf_counter()
    function(x)
    return time.perf_counter() - start


@torch.no_grad()
def race(name, config, x):
    """Prints the peers' times over ours, and gives the lesser."""
    eager = transformers.AutoModel.from_config(config).eval()
    contenders = [torch.compile(eager, backend="nnweave"), eager, torch.compile(eager)]
    ours, wanted, _ = (function(x)[0] for function in contenders)
    error = (ours - wanted).abs().max() / wanted.abs().max()
    rounds = [[seconds(function, x) for function in contenders] for _ in range(ROUNDS)]
    own, *peers = map(min, zip(*rounds, strict=True))
    ratios = [peer / own for peer in peers]
    shown = "eager {:.2f}  Inductor {:.2f}".format(*ratios)
    print(f"{name:12} {own * 1e3:6.1f} ms  {shown}  error {error:.0e}", flush=True)
    return min(ratios)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 1)
    mean = statistics.geometric_mean(race(name, *model) for name, model in MODELS.items())
    print(f"geometric mean against the faster: {mean:.2f}")
