"""Folders from GenAI's builder and from optimum."""

import json

import numpy as np
import pytest

import nnweave
import nnweave_llm
from nnweave import ops
from nnweave.errors import ModelError
from tests.llm.models import END, Seeded, prompt, relative_error, stepwise
from tests.onnx.test_hub import COMMIT, Repository, constants

SEEDED = Seeded("qwen2", tied=False)
TOKENS = prompt(280)
FLOAT32 = 1e-5
"""Only the order of sums differs."""
HELLO = [{"role": "user", "content": "the 12"}]


@pytest.mark.parametrize("ends", [[1, 5, 6], [7, 8, 279, 280]])
@pytest.mark.parametrize("style", ["genai", "optimum", "merged"])
def test_logits_agree_with_onnx_runtime(style, ends, tmp_path):
    model = nnweave_llm.load(SEEDED.write_folder(tmp_path, style), threads=1)
    expected = SEEDED.logits(TOKENS)[np.array(ends) - 1]
    sequence = model.sequence()
    for _ in range(2):
        assert relative_error(stepwise(sequence, TOKENS, ends), expected) < FLOAT32
        sequence.truncate(0)
    assert END in model.tokenizer.end_tokens
    assert model.context_length == SEEDED.context


@pytest.mark.parametrize("style", ["genai", "optimum"])
def test_the_last_block_ends_on_the_last_token_alone(style, tmp_path):
    config = min(
        SEEDED.write_folder(tmp_path, style).glob("[cg]*.json"), key=lambda x: -len(x.name)
    )
    graph = nnweave.Runtime().import_graph(config).graph
    rows = [x.output.shape[-2] for x in graph.nodes if isinstance(x.op, ops.FullyConnected)]
    assert [count == 1 for count in rows] == [False] * 10 + [True] * 5


def test_the_context_ends_where_longrope_would_void_the_cache(tmp_path):
    config = {"n_layer": 2, "max_position_embeddings": 600, "original_max_position_embeddings": 9}
    (SEEDED.write_folder(tmp_path, "optimum") / "config.json").write_text(
        json.dumps(config), "utf-8"
    )
    assert nnweave_llm.load(tmp_path, backends=["builtin"]).context_length == 9


def test_one_file_of_a_folder_can_be_named_and_its_weights_are_in_the_key(tmp_path):
    def last_logits(path):
        return nnweave_llm.load(path, threads=1).sequence().feed(TOKENS[:4])

    folder = SEEDED.write_folder(tmp_path, "optimum")
    renamed = (folder / "onnx/model.onnx").rename(folder / "onnx/model_q4.onnx")
    with pytest.raises(ModelError, match=r"found none of model\.onnx"):
        last_logits(folder)
    assert relative_error(last_logits(renamed), SEEDED.logits(TOKENS[:4])[-1]) < FLOAT32
    weights = folder / "onnx/weights"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert not last_logits(renamed).any()


def test_folders_and_split_files_load_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, folder = Repository(tmp_path / "hub"), tmp_path / "files"
    repository.point("main", COMMIT)
    SEEDED.write_folder(folder, "optimum")
    SEEDED.write_folder(folder / "cpu/int4", "genai")
    SEEDED.write_gguf(folder / "m.gguf", split_max_tensors=16)
    for file in (file for file in folder.rglob("*") if file.is_file()):
        repository.add(file.relative_to(folder).as_posix(), file.read_bytes(), "blob")
    replies = [
        nnweave_llm.load(f"hf://owner/repo{ending}", backends=["builtin"]).chat(HELLO, max_tokens=3)
        for ending in ("", "/onnx/model.onnx", "/cpu/int4", "/m-00001-of-00002.gguf")
    ]
    assert len({"".join(reply) for reply in replies}) == 1
    assert all(reply.tokens == replies[0].tokens != [] for reply in replies)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "expected a folder with genai_config.json or config.json"),
        ("config.json", "[", "not valid JSON"),
        ("config.json", '{"n_layer": 2}', "max_position_embeddings is missing"),
        ("config.json", '{"n_layer": 3, "n_positions": 9}', "lacks 'past_key_values.2.key'"),
        ("config.json", '{"n_layer": 1, "n_positions": 9}', "not a plain decoder's"),
        ("config.json", '{"is_encoder_decoder": true}', "has an encoder too"),
        ("tokenizer.json", None, "cannot read 'tokenizer.json'"),
        ("tokenizer.json", '{"model": 3}', "tokenizer are damaged"),
        ("tokenizer.json", '{"model": {"vocab": {}}, "decoder": {"type": "CTC"}}', "CTC"),
    ],
)
def test_a_folder_that_does_not_fit_is_explained(file, contents, message, tmp_path):
    (SEEDED.write_folder(tmp_path, "optimum") / file).unlink()
    if contents:
        (tmp_path / file).write_text(contents, "utf-8")
    with pytest.raises(ModelError, match=message):
        nnweave_llm.load(tmp_path, backends=["builtin"]).generate("a")


def test_mistakes_with_a_folder_are_told_their_remedy(tmp_path):
    folder = SEEDED.write_folder(tmp_path, "genai")
    with pytest.raises(ModelError, match=r"name .*genai_config\.json"):
        nnweave.load(folder)
    with pytest.raises(ModelError, match=r"other\.onnx: .*no such file"):
        nnweave_llm.load(folder / "other.onnx")
    model = nnweave_llm.load(folder, threads=1, context_length=2 * SEEDED.context)
    with pytest.raises(nnweave.Error, match=f"own context of {SEEDED.context}"):
        model.sequence().feed(prompt(SEEDED.context + 1))
