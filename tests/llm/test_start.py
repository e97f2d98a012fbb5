"""A warm start imports no compiler, loader or tokenizer, whatever the prompts' lengths."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from nnweave_cli.main import main
from tests.llm.models import Seeded

PROGRAM = """
import pathlib, sys, nnweave_llm
model = nnweave_llm.load(sys.argv[1], threads=1, cache_dir=pathlib.Path(sys.argv[2]))
for length in 1, 2, 300, 1100:
    sequence = model.sequence()
    sequence.feed([1] * length), sequence.feed([2])
print(*sys.modules)
"""


@pytest.mark.parametrize("style", ["gguf", "genai"])
def test_what_nnweave_compile_prepares_serves_every_length(style, tmp_path):
    seeded, cache = Seeded(layers=1, context=1200), tmp_path / "cache"
    if style == "gguf":
        path = seeded.write_gguf(tmp_path / "m.gguf")
    else:
        path = seeded.write_folder(tmp_path / "m", style)
    arguments = ["compile", str(path), f"--cache-dir={cache}", "--threads=1"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    command = [sys.executable, "-c", PROGRAM, path, cache]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "nnweave_llm.sequence" in modules
    assert not modules & {"gguf", "jinja2", "nnweave.ops", "nnweave_onnx.model", "tokenizers"}
