"""Times greedy decoding with a KV cache, which meets a new shape at every step.

Each folder is an export of a T5 or Whisper model by optimum:

    optimum-cli export onnx --model google-t5/t5-small t5-small
    optimum-cli export onnx --model openai/whisper-tiny whisper-tiny

No two sentences have the same length, and the sentence that warms up is shorter than all. The
runtimes take turns, sentence by sentence, and must choose the same tokens.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from benchmarks import timing
from tests.support import peers

RUNTIMES = ("nnweave", "onnxruntime")
FORMS = ("separate", "merged")


class Network:
    """One file in one runtime, called with a dict that may hold more than it takes."""

    def __init__(self, runtime, path, threads):
        import onnx

        graph = onnx.load(path, load_external_data=False).graph
        self.inputs = {x.name: x.type.tensor_type.shape.dim for x in graph.input}
        self._outputs = [y.name for y in graph.output]
        self._run = peers.STARTERS[runtime](path, None, threads)

    def __call__(self, feed):
        results = self._run([feed[name] for name in self.inputs])
        return dict(zip(self._outputs, results, strict=True))


class Translator:
    def __init__(self, runtime, folder, merged, threads):
        def load(name):
            return Network(runtime, folder / f"{name}.onnx", threads)

        self._encoder = load("encoder_model")
        self._first = load("decoder_model_merged" if merged else "decoder_model")
        self._next = self._first if merged else load("decoder_with_past_model")
        self._start = json.loads((folder / "config.json").read_bytes())["decoder_start_token_id"]
        self._no_past = {
            name: np.zeros((1, dims[1].dim_value, 0, dims[3].dim_value), np.float32)
            for name, dims in self._next.inputs.items()
            if name.startswith("past_key_values")
        }

    def __call__(self, source, count):
        """`count` tokens, and the seconds of the encoder and of the decoder."""
        began = time.perf_counter()
        (encoded,) = self._encoder(source).values()
        between = time.perf_counter()
        feed = self._no_past | {"encoder_hidden_states": encoded}
        feed["encoder_attention_mask"] = source["attention_mask"]
        tokens = [self._start]
        for step in range(count):
            feed["input_ids"] = np.array([tokens[-1:]], np.int64)
            feed["use_cache_branch"] = np.array([step > 0])
            results = (self._next if step else self._first)(feed)
            tokens.append(int(results.pop("logits")[0, -1].argmax()))
            for name, present in results.items():
                if not step or ".decoder." in name:
                    feed[name.replace("present", "past_key_values")] = present
        return tokens, (between - began, time.perf_counter() - between)


def source_of(length):
    """The inputs of either kind of encoder."""
    rng = np.random.default_rng(length)
    return {
        "input_ids": rng.integers(100, 20_000, (1, length)),
        "attention_mask": np.ones((1, length), np.int64),
        "input_features": rng.normal(0, 0.3, (1, 80, 3000)).astype(np.float32),
    }


def seconds(folder, merged, threads, lengths):
    """For each runtime, the total seconds of its encoder and of its decoder."""
    translators = {name: Translator(name, folder, merged, threads) for name in RUNTIMES}
    for translate in translators.values():
        translate(source_of(3), 3)
    totals = {name: np.zeros(2) for name in RUNTIMES}
    for length in lengths:
        answers = []
        for name, translate in translators.items():
            time.sleep(timing.SETTLE_SECONDS * (threads > 1))
            tokens, spent = translate(source_of(length), length)
            totals[name] += spent
            answers.append(tokens)
        assert answers[0] == answers[1], f"the runtimes disagree: {answers}"
    return totals


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--lengths", type=int, nargs="+", default=[9, 17, 26, 38, 51])
    parser.add_argument("--decoders", nargs="+", choices=FORMS, default=FORMS)
    options = parser.parse_args()
    rows = []
    for folder in options.folders:
        for form in options.decoders:
            job = folder, form == "merged", options.threads, options.lengths
            totals = timing.in_new_process(seconds, *job)
            steps = {name: spent[1] / sum(options.lengths) for name, spent in totals.items()}
            whole = {name: spent.sum() for name, spent in totals.items()}
            ratios = (f"{timing.ratio(figures):.2f}" for figures in (steps, whole))
            rows.append([folder.name, form, *timing.cells(steps, RUNTIMES, 1e3, 2), *ratios])
    titles = (f"{timing.TITLES[name]}, ms a token" for name in RUNTIMES)
    header = ["Model", "Decoder", *titles, "Ratio", "With the encoder"]
    print(timing.conditions(options.threads, RUNTIMES), end="\n\n")
    print(timing.markdown_table(header, rows, text_columns=2))


if __name__ == "__main__":
    main()
