"""Pretrained networks that plain int8 ruins, and real inputs for them.

Three are exported into `$NNWEAVE_LARGE_MODELS` by running this file with a Python that has PyTorch,
timm and transformers. The other two are of the corpus.
"""

import os
import re
from pathlib import Path

import numpy as np

TOKENS = 64
TOKENIZER = "bert_uncased_tokenizer.json"
TIMM = {
    "mobilenetv3_small_f32.onnx": "mobilenetv3_small_100.lamb_in1k",
    "vit_tiny_f32.onnx": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
DISTILBERT, MINILM = "distilbert_sst2_f32.onnx", "minilm_l6_f32.onnx"
MODELS = *TIMM, DISTILBERT, MINILM, "selfie_segmentation_f16.tflite"


def samples(model, count, seed):
    """Crops of photos, or sentences of Python's manual, of which seeds 0 and 1 share none."""
    from tests.quantize.samples import crops

    if model in (DISTILBERT, MINILM):
        return [inputs[: 2 if model == DISTILBERT else 3] for inputs in _sentences(count, seed)]
    changes = {"low": -1, "high": 1} if model.startswith("vit") else {}
    alike = "mobilenetv2_f32.onnx" if model in TIMM else model
    return [(image,) for image in crops(alike, count, seed, **changes)]


def _sentences(count, seed):
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    from tests.support import corpus

    tokenizer = Tokenizer.from_file(str(corpus.find(TOKENIZER))).compile()
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][\w ,]{40,250}\.", text)))
    for number in np.random.default_rng(0).permutation(len(sentences))[seed::2][:count]:
        found = [token for token in tokenizer.encode(sentences[number]).ids if token][:TOKENS]
        ids = np.pad(found, (0, TOKENS - len(found)))[None]
        yield ids, (ids > 0).astype(np.int64), np.zeros_like(ids)


def export(folder):
    import timm
    import torch
    import transformers

    def save(module, file, **inputs):
        names = {"input_names": list(inputs), "output_names": ["logits"]}
        arguments = tuple(inputs.values())
        torch.onnx.export(
            module.eval(), arguments, folder / file, opset_version=20, dynamo=False, **names
        )

    for file, name in TIMM.items():
        save(timm.create_model(name, pretrained=True), file, input=torch.randn(1, 3, 224, 224))
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, attn_implementation="eager"
    )
    mask = (torch.arange(TOKENS) < TOKENS // 2).long()[None]
    save(classifier, DISTILBERT, input_ids=1000 * mask, attention_mask=mask)
    transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.save(str(folder / TOKENIZER))


if __name__ == "__main__":
    export(Path(os.environ["NNWEAVE_LARGE_MODELS"]))
