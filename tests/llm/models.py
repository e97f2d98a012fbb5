"""Small seeded decoders, as GGUF files and as ONNX folders with the same weights.

ONNX Runtime's answers for the ONNX form are the oracle for both.
"""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property

import gguf
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nnweave_llm.text.pieces import BYTE_OF

Kind = gguf.GGMLQuantizationType

MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "Ġ Ġ", "1 2", "Ã ©"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN = [*sorted(BYTE_OF, key=BYTE_OF.get), *(merge.replace(" ", "") for merge in MERGES)]
TOKENS = [*PLAIN, *SPECIAL, "<think>"]
END_OF_TEXT, START, END, THINK = range(len(PLAIN), len(TOKENS))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The formats that the gguf package cannot quantize to, with the offsets of their float16 scales.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
SCALES_AT |= {"IQ4_NL": (0,), "IQ4_XS": (0,)}


def stored_matrix(rng, shape, kind):
    """Weights with a deviation near `1 / sqrt(depth)`, as the format stores them."""
    deviation = shape[1] ** -0.5
    if kind.name not in SCALES_AT:
        return gguf.quantize(rng.standard_normal(shape, np.float32) * deviation, kind)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (math.prod(shape) // block, size), np.uint8)

    def with_scales(*scales):
        for at, scale in zip(SCALES_AT[kind.name], scales, strict=False):
            blocks[:, at : at + 2] = np.float16([scale]).view(np.uint8)
        return gguf.dequantize(blocks[:64], kind)

    # The second scale, where there is one, centres the weights.
    offset = with_scales(1, 0).mean() / -with_scales(0, 1).mean() if SCALES_AT[kind.name][1:] else 0
    scale = deviation / with_scales(1, offset).std()
    with_scales(scale, scale * offset)
    return blocks.reshape(shape[0], -1)


@dataclass
class Seeded:
    architecture: str = "llama"
    kind: str = "F32"
    layers: int = 2
    embedding: int = 64
    feed_forward: int = 96
    heads: int = 4
    groups: int = 2
    width: int = 16
    context: int = 600
    vocabulary: int = len(TOKENS)
    tied: bool = True
    rope: dict = field(default_factory=dict)
    """As in a configuration of `transformers`."""
    settings: dict = field(default_factory=dict)
    """More metadata, or `None` to leave a key out."""

    @cached_property
    def tensors(self):
        """By name: the array to write, and its format."""
        rng, kind, tensors = np.random.default_rng(0), Kind[self.kind], {}
        size, inner, shared = self.embedding, self.heads * self.width, self.groups * self.width
        shapes = {"token_embd": (self.vocabulary, size), "output_norm": (size,)}
        shapes |= {} if self.tied else {"output": (self.vocabulary, size)}
        block = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (size,)),
            **dict.fromkeys(("attn_k", "attn_v"), (shared, size)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (self.feed_forward, size)),
            "attn_q": (inner, size),
            "attn_output": (size, inner),
            "ffn_down": (size, self.feed_forward),
        }
        if self.architecture == "qwen3":
            block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.width,))
        shapes |= {f"blk.{i}.{name}": x for i in range(self.layers) for name, x in block.items()}
        for name, shape in shapes.items():
            if len(shape) == 1:
                tensors[f"{name}.weight"] = np.float32(rng.uniform(0.5, 1.5, shape)), Kind.F32
            else:
                tensors[f"{name}.weight"] = stored_matrix(rng, shape, kind), kind
            if self.architecture == "qwen2" and name.endswith(("_q", "_k", "_v")):
                tensors[f"{name}.bias"] = np.float32(rng.normal(0, 0.5, shape[0])), Kind.F32
        if self.rope.get("type") == "llama3":
            factors = self._frequencies({})[0] / self._frequencies(self.rope)[0]
            tensors["rope_freqs.weight"] = np.float32(factors), Kind.F32
        return tensors

    def metadata(self):
        own = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.embedding,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.groups,
            "attention.key_length": self.width,
            "attention.value_length": self.width,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 1000.0,
        }
        if self.rope.get("type") in ("linear", "yarn"):
            own["rope.scaling.type"] = self.rope["type"]
            own["rope.scaling.factor"] = self.rope["factor"]
            own["rope.scaling.original_context_length"] = self.rope["trained"]
        spare = [f"[PAD{n}]" for n in range(len(TOKENS), self.vocabulary)]
        tokenizer = {
            "model": "gpt2",
            "pre": "qwen2",
            "tokens": TOKENS + spare,
            "token_type": [1] * len(PLAIN) + [3] * len(SPECIAL) + [4] + [5] * len(spare),
            "merges": MERGES,
            "bos_token_id": END_OF_TEXT,
            "eos_token_id": END,
        }
        everything = {f"{self.architecture}.{key}": value for key, value in own.items()}
        everything |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        everything |= {"tokenizer.chat_template": TEMPLATE, **self.settings}
        return {key: value for key, value in everything.items() if value is not None}

    def write_gguf(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata().items():
            adders = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
            getattr(writer, f"add_{adders[type(value)]}")(key, value)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def write_folder(self, folder, style):
        """`style` is "genai", "optimum" or "merged"."""
        folder.mkdir(parents=True, exist_ok=True)
        name = "decoder_model_merged.onnx" if style == "merged" else "model.onnx"
        file = folder / name if style == "genai" else folder / "onnx" / name
        file.parent.mkdir(exist_ok=True)
        onnx.save(self.onnx(style), file, save_as_external_data=True, location="weights")
        decoder = {"filename": name, "head_size": self.width, "num_hidden_layers": self.layers}
        genai = {"context_length": self.context, "eos_token_id": [END], "decoder": decoder}
        files = {
            "config.json": {"num_hidden_layers": self.layers, "n_positions": self.context},
            "tokenizer.json": tokenizer_json(),
            "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"},
        } | ({"genai_config.json": {"model": genai}} if style == "genai" else {})
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents), "utf-8")
        return folder

    def logits(self, tokens):
        """ONNX Runtime's, for every position."""
        import onnxruntime

        model = self.onnx("genai")
        empty = np.zeros((1, self.groups, 0, self.width), np.float32)
        feeds = dict.fromkeys((x.name for x in model.graph.input), empty)
        feeds |= {"input_ids": np.int64([tokens]), "attention_mask": np.int64([[1] * len(tokens)])}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(["logits"], feeds)[0][0]

    def onnx(self, style):
        caches = [f"{i}.{part}" for i in range(self.layers) for part in ("key", "value")]
        cache = ["batch", self.groups, "past", "width" if style == "genai" else self.width]
        info, real, whole = helper.make_tensor_value_info, TensorProto.FLOAT, TensorProto.INT64
        inputs = [info("input_ids", whole, ["batch", "n"])]
        inputs += [info("attention_mask", whole, ["batch", "total"])]
        inputs += [info("position_ids", whole, ["batch", "n"])] * (style != "genai")
        inputs += [info(f"past_key_values.{name}", real, cache) for name in caches]
        names = ["logits", *(f"present.{name}" for name in caches)]
        g = _Graph()
        if style == "merged":  # as in optimum's, the branch with a past has no causal mask
            inputs.append(info("use_cache_branch", TensorProto.BOOL, [1]))
            branches = {}
            for branch, way in ("then_branch", "unmasked"), ("else_branch", "pastless"):
                outputs = [info(name, real, None) for name in self._decoder(g, way)]
                branches[branch], g.nodes = helper.make_graph(g.nodes, branch, [], outputs), []
            g.nodes.append(helper.make_node("If", ["use_cache_branch"], names, **branches))
        else:
            for result, name in zip(self._decoder(g, style), names, strict=True):
                g.nodes.append(helper.make_node("Identity", [result], [name]))
        outputs = [info(x, real, [None] * (3 if x == "logits" else 4)) for x in names]
        graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _decoder(self, g, style):
        weights = {name: gguf.dequantize(*stored) for name, stored in self.tensors.items()}
        weights.setdefault("output.weight", weights["token_embd.weight"])
        frequencies, magnitude = self._frequencies(self.rope)
        angles = np.outer(np.arange(self.context), frequencies)
        tables = [np.float32(f(angles) * magnitude) for f in (np.cos, np.sin)]

        def product(name, x):
            y = g("MatMul", x, weights[f"{name}.weight"].T)
            return g("Add", y, weights[f"{name}.bias"]) if f"{name}.bias" in weights else y

        def norm(name, x):
            mean = g("ReduceMean", g("Mul", x, x), [-1])
            normal = g("Div", x, g("Sqrt", g("Add", mean, np.float32(1e-5))))
            return g("Mul", normal, weights[f"{name}.weight"])

        def projected(name, x):
            y = product(name, x)
            if f"{name}_norm.weight" in weights:
                y = norm(f"{name}_norm", g("Reshape", y, [0, 0, -1, self.width]))
                y = g("Reshape", y, [0, 0, -1])
            return y

        x, presents = g("Gather", weights["token_embd.weight"], "input_ids"), []
        attend = self._fused_attention if style == "genai" else self._plain_attention
        for i in range(self.layers):
            normal = norm(f"blk.{i}.attn_norm", x)
            parts = [projected(f"blk.{i}.attn_{part}", normal) for part in "qkv"]
            pasts = [f"past_key_values.{i}.{part}" for part in ("key", "value")]
            y, *grown = attend(g, style, parts, pasts, tables)
            presents += grown
            x = g("Add", x, product(f"blk.{i}.attn_output", y))
            normal = norm(f"blk.{i}.ffn_norm", x)
            gate, up = (product(f"blk.{i}.ffn_{part}", normal) for part in ("gate", "up"))
            gated = g("Mul", g("Mul", gate, g("Sigmoid", gate)), up)
            x = g("Add", x, product(f"blk.{i}.ffn_down", gated))
        return [product("output", norm("output_norm", x)), *presents]

    def _fused_attention(self, g, _style, parts, pasts, tables):
        last = g("Sub", g("ReduceSum", "attention_mask", [1], keepdims=0), [1])
        total = g("Gather", g("Shape", "attention_mask"), np.int64(1))
        lengths = (g("Cast", x, to=TensorProto.INT32) for x in (last, total))
        return g(
            "GroupQueryAttention",
            *(*parts, *pasts, *lengths, *tables),
            outputs=3,
            domain="com.microsoft",
            num_heads=self.heads,
            kv_num_heads=self.groups,
            do_rotary=1,
            rotary_interleaved=int(self.architecture == "llama"),
        )

    def _plain_attention(self, g, style, parts, pasts, tables):
        turned = {"domain": "com.microsoft", "interleaved": int(self.architecture == "llama")}
        parts[:2] = (g("RotaryEmbedding", x, "position_ids", *tables, **turned) for x in parts[:2])
        query, *caches = (
            g("Transpose", g("Reshape", x, [0, 0, -1, self.width]), perm=[0, 2, 1, 3])
            for x in parts
        )
        if style != "pastless":
            caches = [g("Concat", old, x, axis=2) for old, x in zip(pasts, caches, strict=True)]
        owners = np.arange(self.heads) // (self.heads // self.groups)
        key, value = (g("Gather", x, owners, axis=1) for x in caches)
        scores = g("MatMul", query, g("Transpose", key, perm=[0, 1, 3, 2]))
        scores = g("Mul", scores, np.float32(self.width**-0.5))
        if style != "unmasked":
            counts = g("CumSum", "attention_mask", np.int64(1), exclusive=1)
            is_seen = g("LessOrEqual", counts, g("Unsqueeze", "position_ids", [1, 3]))
            scores = g("Where", is_seen, scores, np.float32(-1e30))
        y = g("Transpose", g("MatMul", g("Softmax", scores), value), perm=[0, 2, 1, 3])
        return g("Reshape", y, [0, 0, -1]), *caches

    def _frequencies(self, rope):
        """And the magnitude, as the papers and `transformers` define them."""
        plain = 1000.0 ** -(np.arange(0, self.width, 2) / self.width)
        if not rope:
            return plain, 1
        factor, turns = rope["factor"], rope["trained"] * plain / math.tau
        kept, magnitude = 0, 1
        if rope["type"] == "llama3":
            kept = np.interp(turns, [1, 4], [0, 1])
        elif rope["type"] == "yarn":
            fast, slow = np.flatnonzero(turns >= 32)[-1], np.flatnonzero(turns <= 1)[0]
            kept = np.interp(np.arange(len(plain)), [fast, slow], [1, 0])
            magnitude = 1 + math.log(factor) / 10
        return plain * kept + plain / factor * (1 - kept), magnitude


class _Graph:
    def __init__(self):
        self.nodes, self.constants, self._count = [], [], 0

    def __call__(self, op, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        names = [self._name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def _constant(self, data):
        self.constants.append(numpy_helper.from_array(np.asarray(data), self._name()))
        return self.constants[-1].name

    def _name(self):
        self._count += 1
        return f"t{self._count}"


def tokenizer_json():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = enumerate(TOKENS[len(PLAIN) :], len(PLAIN))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {text: token for token, text in enumerate(PLAIN)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": x in SPECIAL, **flags} for n, x in added
        ],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [x.split() for x in MERGES]},
    }


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(len(PLAIN), size=length).tolist()


def stepwise(sequence, tokens, ends):
    """The logits after each of these numbers of tokens."""
    pieces = zip([0, *ends], ends, strict=False)
    return np.array([sequence.feed(tokens[start:end]) for start, end in pieces])


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
