"""The standard's operators that run on the reference fallback, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from nnweave.errors import ModelError, UnsupportedError
from tests.onnx.models import Const, agree, assemble, load, noise, ours, parse, single

ON = {"format_options": {}}


def text(*items):
    return np.array(items, object)


WORDS = text("The", "cat", "", "café au lait", "THE", "Éa", "the cat", " a  b ", "1,2,,3,", "٣")


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
@pytest.mark.parametrize("stopwords", [None, ["The", "éa", "au"]])
def test_string_normalizer(stopwords, sensitive, action):
    options = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": "C.UTF-8"}
    for x in (WORDS, WORDS[None], WORDS[:1]):
        agree(*single("StringNormalizer", x, stopwords=stopwords, **options), **ON)


@pytest.mark.parametrize("delimiter", [None, "", ",", " ", "at"])
@pytest.mark.parametrize("maxsplit", [None, 0, 1])
def test_string_split(maxsplit, delimiter):
    options = {"delimiter": delimiter, "maxsplit": maxsplit, "outputs": 2}
    agree(*single("StringSplit", WORDS.reshape(2, -1), **options), **ON)


def test_strings_are_joined_and_compared():
    for kind in ("StringConcat", "Equal"):
        agree(*single(kind, WORDS[:, None], WORDS), **ON)


@pytest.mark.parametrize(
    "pattern", [r"\w+", r"\d", r".*\bcaf\b.*", r"(?i)the.*", r"[^a-z]*", r"\S+"]
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    agree(*single("RegexFullMatch", WORDS, pattern=pattern), **ON)


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", "a{,2}", "(?i)éa"])
def test_patterns_that_python_would_misread_are_refused(pattern):
    with pytest.raises(ModelError, match="supported"):
        load(single("RegexFullMatch", WORDS, pattern=pattern)[0], **ON)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
def test_casts_to_and_from_strings(dtype):
    numbers = [0, 1, 7, 100.5, 0.1]
    if "float" in dtype:
        numbers += [np.nan, np.inf, -np.inf, 1 / 3, 1e-7, -60000]
    agree(*single("Cast", np.array(numbers).astype(dtype), to=TensorProto.STRING), **ON)
    written = text("0", "1", "100.5", *(["-INF", "NaN", "1e-3"] if "float" in dtype else []))
    agree(*single("CastLike", written, np.zeros(1, dtype)), **ON)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("kind", ["E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ"])
def test_casts_to_8_bit_floats(kind, saturate):
    rng = np.random.default_rng(0)
    x = noise(rng, 200) * np.exp2(rng.integers(-20, 20, 200), dtype=np.float32)
    if kind == "E5M2" and not saturate:  # ONNX Runtime gives NaN for some that must be infinite
        x = x[abs(x) < 57344]
    to = getattr(TensorProto, f"FLOAT8{kind}")
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=to, saturate=saturate),
        helper.make_node("Cast", ["narrow"], ["y"], to=TensorProto.FLOAT),
    ]
    agree(assemble(nodes, {"x": x}, {}, ["y"]), {"x": x}, tolerance=0, **ON)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("seed", range(8))
def test_tf_idf(seed, mode):
    rng = np.random.default_rng(seed)
    grams = [
        rng.permutation(list(itertools.product(range(3), repeat=n)))[: n * 2] for n in (1, 2, 3)
    ]
    pool, x = np.concatenate([g.ravel() for g in grams]), rng.integers(0, 3, (2, 12)[seed % 2 :])
    least, most = sorted(rng.integers(1, 4, 2).tolist())
    options = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": seed % 3}
    options |= {"ngram_counts": [0, 2, 10], "ngram_indexes": rng.permutation(12).tolist()}
    options |= {"weights": rng.random(12).tolist() if seed < 6 else None, "mode": mode}
    if seed % 4 < 2:
        x, options["pool_strings"] = x.astype(str).astype(object), pool.astype(str).tolist()
    else:
        options["pool_int64s"] = pool.tolist()
    agree(*single("TfIdfVectorizer", x, **options), **ON)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("sort", [0, 1])
def test_unique(sort, axis):
    x = np.random.default_rng(0).integers(-1, 1, (5, 4, 2)).astype(np.float32)
    for outputs in (4, ["y", "", "inverse"]):
        agree(*single("Unique", x, axis=axis, sorted=sort, outputs=outputs), **ON)


@pytest.mark.parametrize("seed", range(4))
def test_mel_weight_matrix(seed):
    rng = np.random.default_rng(seed)
    sizes = np.int64([rng.integers(8, 80), 2 ** rng.integers(6, 10), 16000])
    operands = map(Const, (*sizes, *np.float32([rng.integers(100), rng.integers(4000, 8000)])))
    agree(*single("MelWeightMatrix", *operands, output_datatype=(1, 11)[seed % 2]), **ON)


def test_the_body_of_a_sequence_map_is_compiled():
    """The reference's own MaxPool gives wrong indices."""
    model = parse("""g (seq(float[1, 2, n]) x) => (seq(int64) y) {
        y = SequenceMap(x) <body = b (float[1, 2, n] item) => (int64[1, 2, m] places) {
            peaks, places = MaxPool<kernel_shape = [3]>(item)
        }>
    }""")
    items = [noise(np.random.default_rng(size), 1, 2, size) for size in (4, 7)]
    for got, item in zip(ours(model, {"x": items}, **ON)[0], items, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(item, 3, -1)
        np.testing.assert_array_equal(item.ravel()[got], windows.max(-1))


def test_what_the_reference_gets_wrong_is_refused():
    model = parse(
        """g (float[1, 2, 3, 4] x, float[n] real) => (float[] y) {
            items = SequenceConstruct(x, real)
            position = ArgMax<keepdims = 0>(real)
            item = SequenceAt(items, position)
            y = Softmax(item)
        }""",
        opset=12,
    )
    with pytest.raises(UnsupportedError, match=r"unknown rank.*Softmax of opset 12 wrongly"):
        load(model, **ON)
