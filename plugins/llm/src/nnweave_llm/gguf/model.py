"""A GGUF file as a model: the decoder that its tensors are the weights of."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nnweave import compose, ops
from nnweave.composites import Attention
from nnweave.errors import UnsupportedError
from nnweave.formats import IModel, LoadOptions, ModelSource
from nnweave.ir import Builder, Origin, Value, float16, float32, int64, require
from nnweave_llm.decoder import edge_specs
from nnweave_llm.gguf.architectures import Sizes, find_architecture
from nnweave_llm.gguf.rope import read_rope
from nnweave_llm.gguf.tensors import read_file
from nnweave_llm.last_token import last_token

_EMBEDDING, _OUTPUT, _ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


class GgufModel(IModel):
    def __init__(self, source: ModelSource, options: LoadOptions) -> None:
        header, self.tensors = read_file(source, options.limits)
        self.architecture, settings = find_architecture(header)
        self.sizes = sizes = Sizes.of(settings)
        self.epsilon = settings.real("attention.layer_norm_rms_epsilon")
        require(_EMBEDDING in self.tensors, f"the tensor {_EMBEDDING!r} is missing")
        self.vocabulary = (*self.tensors[_EMBEDDING].shape, 0)[0]
        self._check_tensors()
        factors = self.tensors.get(_ROPE_FACTORS)
        self.rope = read_rope(settings, sizes.head_width, factors.floats() if factors else None)
        caches = [(float16, sizes.groups, sizes.head_width)] * 2 * sizes.layers
        self.inputs, self.outputs = edge_specs(caches, self.vocabulary)

    def build(self, b: Builder, inputs: Sequence[Value]) -> dict[str, Value]:
        results = _Decoder(b, self).build(*inputs)
        return {spec.name: y for spec, y in zip(self.outputs, results, strict=True)}

    def _check_tensors(self) -> None:
        """A tensor that nothing reads would change the results, so it is refused."""
        layers, embedding, feed_forward, heads, groups, width = self.sizes
        block = {
            "attn_norm": (embedding,),
            "attn_q": (heads * width, embedding),
            "attn_k": (groups * width, embedding),
            "attn_v": (groups * width, embedding),
            "attn_output": (embedding, heads * width),
            "ffn_norm": (embedding,),
            "ffn_gate": (feed_forward, embedding),
            "ffn_up": (feed_forward, embedding),
            "ffn_down": (embedding, feed_forward),
        }
        if self.architecture.normalizes_heads:
            block |= {"attn_q_norm": (width,), "attn_k_norm": (width,)}
        table = self.vocabulary, embedding
        required = {f"blk.{i}.{name}.weight": x for i in range(layers) for name, x in block.items()}
        required |= {"output_norm.weight": (embedding,)}
        shapes = required | {_OUTPUT: table}
        shapes |= {f"{n.removesuffix('weight')}bias": x[:1] for n, x in shapes.items() if x[1:]}
        shapes |= {_EMBEDDING: table, _ROPE_FACTORS: (width // 2,)}
        for name, tensor in self.tensors.items():
            if name not in shapes:
                raise UnsupportedError(f"the tensor {name!r} has no place in this architecture")
            expected, found = list(shapes[name]), list(tensor.shape)
            require(found == expected, f"the tensor {name!r} must be {expected}, but is {found}")
        for name in required:
            require(name in self.tensors, f"the tensor {name!r} is missing")


class _Decoder:
    """Adds one model's nodes. The file has no operators, so each step is given as one."""

    def __init__(self, b: Builder, model: GgufModel) -> None:
        self._b, self._model = b, model
        self._numbers = itertools.count()

    def build(self, tokens: Value, *pasts: Value) -> list[Value]:
        b, model = self._b, self._model
        with self._step("Embedding", "token_embd"):
            table = model.tensors[_EMBEDDING].constant(b)
            x = b.label(b.add(ops.Gather(0), table, tokens), "token_embd")
        with self._step("Positions", "positions"):
            count = b.add(ops.Iota(tokens.shape[1], int64))
            positions = b.add(ops.Add(), count, b.from_dims(pasts[0].shape[2]))
            self._positions = compose.reshape_to(b, positions, (1, 1, tokens.shape[1], 1))
            self._cos, self._sin = self._turns(positions)
        presents: list[Value] = []
        for layer in range(model.sizes.layers):
            block = f"blk.{layer}"
            x, *grown = self._attention(block, x, *pasts[2 * layer : 2 * layer + 2])
            x = b.label(self._feed_forward(block, x), block)
            presents += grown
        tied = None if _OUTPUT in model.tensors else table
        logits = self._product("output", self._norm("output_norm", x), tied)
        with self._step("Slice", "last_token"):
            return [last_token(b, logits, presents), *presents]

    def _attention(self, block: str, x: Value, *pasts: Value) -> list[Value]:
        b, width = self._b, self._model.sizes.head_width
        normal = self._norm(f"{block}.attn_norm", x)
        query, *fresh = (self._heads(f"{block}.attn_{part}", normal) for part in "qkv")
        with self._step("Concat", f"{block}.cache"):
            pairs = zip(pasts, fresh, strict=True)
            caches = [compose.concat(b, [old, compose.cast(b, y, float16)], 2) for old, y in pairs]
        with self._step("Attention", f"{block}.attn"):
            heads = b.add(Attention(width**-0.5, after=0), query, *caches, self._positions)
            merged = compose.transpose(b, heads, (0, 2, 1, 3))
            merged = compose.reshape_to(b, merged, (*x.shape[:2], heads.shape[1] * width))
        return [self._residual(f"{block}.attn_output", merged, x), *caches]

    def _heads(self, name: str, x: Value) -> Value:
        """A query, key or value as `[batch, heads, tokens, width]`."""
        b, model, width = self._b, self._model, self._model.sizes.head_width
        y = self._product(name, x)
        with self._step("Reshape", name):
            y = compose.reshape_to(b, y, (*y.shape[:2], y.shape[2] // width, width))
        if not name.endswith("v"):
            y = self._norm(f"{name}_norm", y) if model.architecture.normalizes_heads else y
            with self._step("RoPE", name):
                y = self._rotated(y)
        with self._step("Transpose", name):
            return compose.transpose(b, y, (0, 2, 1, 3))

    def _turns(self, positions: Value) -> tuple[Value, Value]:
        """Cosines and signed sines, `[tokens, 1, 2, pairs]`, computed once for all layers."""
        b, (frequencies, magnitude) = self._b, self._model.rope
        column = compose.reshape_to(b, positions, (positions.shape[0], 1, 1, 1))
        with np.errstate(over="ignore"):
            signed = b.constant([-frequencies, frequencies], float32)
        angles = b.add(ops.Mul(), compose.cast(b, column, float32), signed)
        cos, sin = (
            compose.apply(b, ops.Mul(), b.add(op, angles), magnitude)
            for op in (ops.Cos(), ops.Sin())
        )
        return cos, sin

    def _rotated(self, x: Value) -> Value:
        """The pairs' first elements come before their second ones, whatever the file's order.

        Queries and keys are reordered alike, so their products stay the same.
        """
        b, pairs = self._b, self._model.sizes.head_width // 2
        if self._model.architecture.rotates_neighbours:
            halves = compose.move_axis(b, compose.reshape_to(b, x, (*x.shape[:3], pairs, 2)), 4, 3)
        else:
            halves = compose.reshape_to(b, x, (*x.shape[:3], 2, pairs))
        along = b.add(ops.Mul(), halves, self._cos)
        across = b.add(ops.Mul(), compose.flip(b, halves, [3]), self._sin)
        return compose.reshape_to(b, b.add(ops.Add(), along, across), x.shape)

    def _feed_forward(self, block: str, x: Value) -> Value:
        b, normal = self._b, self._norm(f"{block}.ffn_norm", x)
        gate, up = (self._product(f"{block}.ffn_{part}", normal) for part in ("gate", "up"))
        with self._step("SwiGLU", f"{block}.ffn"):
            gated = b.add(ops.Mul(), b.add(ops.Mul(), gate, b.add(ops.Sigmoid(), gate)), up)
        return self._residual(f"{block}.ffn_down", gated, x)

    def _residual(self, name: str, x: Value, skipped: Value) -> Value:
        y = self._product(name, x)
        with self._step("Add", name):
            return self._b.add(ops.Add(), y, skipped)

    def _norm(self, name: str, x: Value) -> Value:
        b, model = self._b, self._model
        with self._step("RMSNorm", name):
            gains = b.constant(model.tensors[f"{name}.weight"].floats())
            normal = b.add(ops.Normalize(model.epsilon, centre=False), x)
            return b.label(b.add(ops.Mul(), normal, gains), name)

    def _product(self, name: str, x: Value, weights: Value | None = None) -> Value:
        b, tensors = self._b, self._model.tensors
        with self._step("MatMul", name):
            weights = weights or tensors[f"{name}.weight"].constant(b)
            bias = tensors.get(f"{name}.bias")
            y = compose.fully_connected(b, x, weights, b.constant(bias.floats()) if bias else None)
            return b.label(y, name)

    @contextmanager
    def _step(self, kind: str, name: str) -> Iterator[None]:
        with self._b.source(Origin(next(self._numbers), kind, name)):
            yield
