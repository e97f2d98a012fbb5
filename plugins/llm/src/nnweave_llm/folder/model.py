"""An ONNX decoder as a model that takes only tokens and its KV cache."""

import posixpath
from collections.abc import Sequence
from typing import Any

from nnweave import compose, ops
from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import IModel, LoadOptions, ModelSource, TensorSpec
from nnweave.ir import Builder, Dim, DType, Origin, Value, float32, require
from nnweave_llm.decoder import FIRST_RUN, LOGITS, TOKENS, edge_specs
from nnweave_llm.folder.config import find_decoder, read_config
from nnweave_llm.last_token import last_token

_USUAL_NAMES = {
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
_MASK, _POSITIONS, _USES_CACHE = "attention_mask", "position_ids", "use_cache_branch"


class _Member(ModelSource):
    """A file of a folder. Its companions are the folder's, so the cache's key covers them."""

    def __init__(self, folder: ModelSource, name: str) -> None:
        super().__init__(name, folder.companion(name), folder.path and folder.path.parent / name)
        self._folder = folder

    def companion(self, relative: str) -> Any:
        return self._folder.companion(posixpath.join(posixpath.dirname(self.name), relative))


class FolderModel(IModel):
    """The signature is the name of the ONNX file, where a folder has several."""

    def __init__(self, source: ModelSource, options: LoadOptions) -> None:
        config = read_config(source)
        file = options.signature or find_decoder(source, config)
        file, self._is_first = file.removesuffix(FIRST_RUN), file.endswith(FIRST_RUN)
        require(file.endswith(".onnx"), f"expected the name of an ONNX file, but got {file!r}")
        self._onnx = options.load(_Member(source, file))
        names = _USUAL_NAMES | config.names
        self._pasts, presents = (
            [
                names[f"{time}_{part}_names"].replace("%d", str(layer))
                for layer in range(config.layers)
                for part in ("key", "value")
            ]
            for time in ("past", "present")
        )
        self._results = [names.get(LOGITS, LOGITS), *presents]
        self._roles = {names.get(x, x): x for x in (TOKENS.name, _MASK, _POSITIONS, _USES_CACHE)}
        inputs = {spec.name: spec for spec in self._onnx.inputs}
        outputs = {spec.name: spec for spec in self._onnx.outputs}
        if unknown := inputs.keys() - self._roles.keys() - set(self._pasts):
            raise UnsupportedError(
                f"{file} has inputs that are not a plain decoder's: {min(unknown)}"
            )
        needed = names.get(TOKENS.name, TOKENS.name), *self._pasts, *self._results
        for name in (name for name in needed if name not in inputs | outputs):
            raise ModelError(f"{file} lacks {name!r}; export it with its KV cache")
        caches = [_cache(inputs[name], config.head_width) for name in self._pasts]
        self.inputs, self.outputs = edge_specs(caches, config.vocabulary or "vocabulary")
        self.signatures = [file + FIRST_RUN] if _USES_CACHE in inputs else []

    def build(self, b: Builder, inputs: Sequence[Value]) -> dict[str, Value]:
        tokens, *pasts = inputs
        given = dict(zip(self._pasts, pasts, strict=True))
        before = 0 if self._is_first else pasts[0].shape[2]
        with b.source(Origin(-1, "Inputs")):
            for spec in self._onnx.inputs:
                if spec.name not in given:
                    given[spec.name] = self._input(b, spec, tokens, before)
        results = self._onnx.build(b, [given[spec.name] for spec in self._onnx.inputs])
        logits, *presents = (results[name] for name in self._results)
        with b.source(Origin(-2, "Slice", "last_token")):
            if self._is_first:  # that branch ignores the cache, which has to grow all the same
                presents = [compose.concat(b, x, 2) for x in zip(pasts, presents, strict=True)]
            logits = compose.cast(b, last_token(b, logits, presents), float32)
        return {spec.name: y for spec, y in zip(self.outputs, [logits, *presents], strict=True)}

    def _input(self, b: Builder, spec: TensorSpec, tokens: Value, before: Dim) -> Value:
        role, count = self._roles[spec.name], tokens.shape[1]
        if role == _MASK:
            return compose.full(b, (1, before + count), 1, spec.dtype)
        if role == _POSITIONS:
            steps = compose.reshape_to(b, b.add(ops.Iota(count, spec.dtype)), (1, count))
            return b.add(ops.Add(), steps, b.from_dims(before, spec.dtype))
        if role == _USES_CACHE:
            return b.constant([not self._is_first])
        return compose.cast(b, tokens, spec.dtype)


def _cache(spec: TensorSpec, head_width: int) -> tuple[DType, int, int]:
    match spec.shape:
        case (_, int(heads), str(), int(width)):
            return spec.dtype, heads, width
        case (_, int(heads), str(), str()) if head_width:
            return spec.dtype, heads, head_width
    raise UnsupportedError(f"a KV cache must be [batch, heads, tokens, width], but is {spec}")
