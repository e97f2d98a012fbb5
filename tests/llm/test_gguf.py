"""GGUF files give the logits that ONNX Runtime and llama.cpp give for the same weights."""

import pickle

import numpy as np
import pytest

import nnweave
import nnweave_llm
from nnweave.errors import ModelError, UnsupportedError
from tests.llm.models import Kind, Seeded, prompt, relative_error, stepwise

TOKENS, ENDS = prompt(300), [1, 9, 10, 298, 299, 300]
HALF_CACHE = 2e-3
"""Keys and values are rounded to float16, by up to 5e-4 each. A wrong RoPE is off by 0.1."""
BYTE_ACTIVATIONS = 4e-2
"""Each product may round its input by 1/254 of a block's largest, and 15 of them add up."""

WIDE = {"embedding": 256, "feed_forward": 256, "width": 64, "layers": 1}
CASES = {
    "llama": Seeded(),
    "qwen2": Seeded("qwen2", tied=False),
    "qwen3": Seeded("qwen3", width=32),
    "linear": Seeded(rope={"type": "linear", "factor": 4.0, "trained": 256}),
    "yarn": Seeded("qwen3", rope={"type": "yarn", "factor": 4.0, "trained": 256}),
    "llama3": Seeded(rope={"type": "llama3", "factor": 8.0, "trained": 128}),
    "F16": Seeded(kind="F16", **WIDE),
    "BF16": Seeded(kind="BF16", **WIDE),
}
BLOCKS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
CASES |= {kind: Seeded(kind=kind, **WIDE) for kind in BLOCKS.split()}
COMPILED = "llama", "qwen2", "qwen3", "F16", "Q4_0", "Q4_K"


def ours(case, tmp_path, backend):
    path = CASES[case].write_gguf(tmp_path / "model.gguf")
    model = nnweave_llm.load(path, backends=[backend], threads=1)
    return stepwise(model.sequence(), TOKENS, ENDS)


@pytest.mark.parametrize(
    ("case", "backend"), [*((x, "builtin") for x in CASES), *((x, "cpu") for x in COMPILED)]
)
def test_logits_agree_with_onnx_runtime(case, backend, tmp_path):
    expected = CASES[case].logits(TOKENS)[np.array(ENDS) - 1]
    tolerance = BYTE_ACTIVATIONS if backend == "cpu" and case in BLOCKS else HALF_CACHE
    assert relative_error(ours(case, tmp_path, backend), expected) < tolerance


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_llama_cpp(case, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    found = ours(case, tmp_path, "builtin")
    options = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "logits_all": True}
    peer = llama_cpp.Llama(str(tmp_path / "model.gguf"), verbose=False, **options)
    peer.eval(TOKENS)
    # It rounds activations to the weights' own type, which for bfloat16 has 8 bits too.
    tolerance = BYTE_ACTIVATIONS if case in BLOCKS or case == "BF16" else HALF_CACHE
    assert relative_error(found, peer.scores[np.array(ENDS) - 1]) < tolerance


def test_a_file_is_an_ordinary_model_with_a_past_and_a_present(gguf_file):
    session = nnweave.load(gguf_file, backends=["builtin"])
    empty = [np.zeros((1, 2, 0, 16), np.float16)] * 4
    _, *presents = session.run(np.int64([TOKENS[:5]]), *empty).values()
    outputs = session.run(np.int64([TOKENS[5:7]]), *presents)
    expected = Seeded(tied=False).logits(TOKENS[:7])
    assert outputs["present.1.value"].shape == (1, 2, 7, 16)
    assert relative_error(outputs["logits"][0], expected[-1:]) < HALF_CACHE
    assert "blk.1.ffn_down" in str(session.explain())
    every_position = nnweave.load(gguf_file, backends=["builtin"], outputs=["output"])
    found = every_position.run(np.int64([TOKENS[:7]]), *empty)["output"][0]
    assert relative_error(found, expected) < HALF_CACHE


def test_a_split_model_gives_the_same_bits(model, tmp_path):
    Seeded(tied=False).write_gguf(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    split = nnweave_llm.load(first, threads=1).sequence()
    assert np.array_equal(split.feed(TOKENS[:9]), model.sequence().feed(TOKENS[:9]))
    assert pickle.loads(pickle.dumps(split.session)).state_length == 9
    for load in nnweave.load, nnweave_llm.load:
        with pytest.raises(ModelError, match="load the first"):
            load(second)
    third.unlink()
    with pytest.raises(ModelError, match=third.name):
        nnweave_llm.load(first, threads=1)


@pytest.mark.parametrize(
    ("seeded", "error", "message"),
    [
        (Seeded("gemma3"), UnsupportedError, "architecture 'gemma3' is not supported"),
        (Seeded(settings={"llama.rope.scaling.type": "longrope"}), UnsupportedError, "'longrope'"),
        (Seeded(settings={"llama.expert_count": 8}), UnsupportedError, "expert_count must be 0"),
        (Seeded(settings={"llama.rope.dimension_count": 8}), UnsupportedError, "must be 16"),
        (Seeded(settings={"llama.block_count": 1}), UnsupportedError, "'blk.1.* has no place"),
        (Seeded(settings={"llama.block_count": 3}), ModelError, "'blk.2.* is missing"),
        (Seeded(settings={"llama.block_count": "2"}), ModelError, "must be of type int"),
        (Seeded(settings={"llama.embedding_length": None}), ModelError, "length is missing"),
        (Seeded(settings={"llama.feed_forward_length": 8}), ModelError, r"must be \[8, 64\]"),
    ],
)
def test_what_cannot_run_is_refused_by_name(seeded, error, message, tmp_path):
    with pytest.raises(error, match=f"m.gguf: .*{message}"):
        nnweave_llm.load(seeded.write_gguf(tmp_path / "m.gguf"))


def test_a_type_of_tensor_that_cannot_be_read_is_named(tmp_path):
    seeded = Seeded()
    seeded.tensors["output_norm.weight"] = np.ones(64, np.int32), Kind.I32
    with pytest.raises(UnsupportedError, match=r"'output_norm\.weight' has the type I32"):
        nnweave_llm.load(seeded.write_gguf(tmp_path / "m.gguf"))
