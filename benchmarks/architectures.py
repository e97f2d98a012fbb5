"""Exports six common architectures with seeded weights, and a manifest in the corpus's format.

python benchmarks/architectures.py FOLDER    (needs torch, onnx and transformers)
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from torch import nn


def unit(depth, channels, window=1, stride=1, activation=nn.SiLU):
    """A convolution whose batch normalisation has been folded in."""
    convolution = nn.Conv2d(depth, channels, window, stride, window // 2)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, activation())


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and all that they make is merged."""

    def __init__(self, depth, channels, blocks=1):
        super().__init__()
        half = channels // 2
        self.split, self.merge = unit(depth, channels), unit((2 + blocks) * half, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x):
        parts = list(self.split(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.merge(torch.cat(parts, 1))


class Detector(nn.Module):
    """Like YOLOv8n: a backbone, a pyramid of pools, a two-way neck and three heads."""

    def __init__(self):
        super().__init__()
        self.stem = unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(unit(width // 2, width, 3, 2), CrossStage(width, width, blocks))
            for width, blocks in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.narrow, self.pool, self.widen = unit(256, 128), nn.MaxPool2d(5, 1, 2), unit(512, 256)
        self.upsample = nn.Upsample(scale_factor=2)
        self.rising = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.shrink = nn.ModuleList([unit(64, 64, 3, 2), unit(128, 128, 3, 2)])
        self.falling = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(unit(depth, n, 3), unit(n, n, 3), nn.Conv2d(n, n, 1))
                for depth in (64, 128, 256)
            )
            for n in (64, 80)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        *_, fine, middle, coarse = features
        pools = [self.narrow(coarse)]
        for _ in range(3):
            pools.append(self.pool(pools[-1]))
        coarse = self.widen(torch.cat(pools, 1))
        middle = self.rising[0](torch.cat([self.upsample(coarse), middle], 1))
        levels = [self.rising[1](torch.cat([self.upsample(middle), fine], 1))]
        for shrink, stage, level in zip(self.shrink, self.falling, (middle, coarse), strict=True):
            levels.append(stage(torch.cat([shrink(levels[-1]), level], 1)))
        boxes, classes = (
            torch.cat([head(y).flatten(2) for head, y in zip(heads, levels, strict=True)], 2)
            for heads in (self.boxes, self.classes)
        )
        sides = (boxes.view(1, 4, 16, -1).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
        return torch.cat([sides, classes.sigmoid()], 1)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256, 512)):
        super().__init__()

        def pair(depth, channels):
            return nn.Sequential(*(unit(n, channels, 3, 1, nn.ReLU) for n in (depth, channels)))

        rising = widths[-2::-1]
        self.encoders = nn.ModuleList(map(pair, (3, *widths), widths))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in rising)
        self.decoders = nn.ModuleList(pair(2 * n, n) for n in rising)
        self.classify = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), upsample(x)], 1))
        return self.classify(x)


class HiddenState(nn.Module):
    def __init__(self, config):
        super().__init__()
        model = transformers.AutoModel.from_config(config)
        self.model = model.encoder if config.is_encoder_decoder else model

    def forward(self, x):
        return self.model(x).last_hidden_state


def image(side):
    shape = [1, 3, side, side]
    return {"dtype": "float32", "shape": shape, "low": -1, "high": 1, "source": "photos"}


TOKENS = {"dtype": "int64", "shape": [1, 128], "low": 1000, "high": 29000}
SPECTROGRAM = {"dtype": "float32", "shape": [1, 80, 3000], "low": -1, "high": 1}
VIT_SMALL = transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
CONVNEXT_TINY = transformers.ConvNextConfig(layer_scale_init_value=0.5)
MODELS = {
    "vit_small": (lambda: HiddenState(VIT_SMALL), image(224)),
    "bert_base": (lambda: HiddenState(transformers.BertConfig()), TOKENS),
    "whisper_tiny_encoder": (lambda: HiddenState(transformers.WhisperConfig()), SPECTROGRAM),
    "convnext_tiny": (lambda: HiddenState(CONVNEXT_TINY), image(224)),
    "detector": (Detector, image(640)),
    "unet": (UNet, image(256)),
}


def export(folder, name, build, spec):
    """Writes one model, and gives its entry in the manifest."""
    torch.manual_seed(0)
    file = f"{name}_f32.onnx"
    example = torch.zeros(spec["shape"], dtype=getattr(torch, spec["dtype"]))
    with torch.no_grad():
        torch.onnx.export(build().eval(), (example,), folder / file, opset_version=17, dynamo=False)
    peers = ["onnxruntime", "openvino"]
    return {"file": file, "format": "onnx", "inputs": [spec], "runs_in": peers, "heavy": True}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    entries = [export(target, name, *model) for name, model in MODELS.items()]
    (target / "manifest.json").write_text(json.dumps(entries, indent=1), encoding="utf-8")
