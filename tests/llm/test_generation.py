"""Sequences, sampling, streaming and `nnweave generate`."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import nnweave
import nnweave_llm
from nnweave.errors import ConfigError, ExecutionError, InputError
from nnweave_cli.main import main
from nnweave_llm.sampling import Sampler
from tests.llm.models import END, START, TOKENS, Seeded, prompt

SAME_SUMS = 2e-3
"""Of logits near 1. Runs of other lengths add in another order, which may move a float16 key."""


@pytest.fixture
def saying(model, monkeypatch):
    """Makes a reply in which the model chooses these tokens. Bytes are their own ids."""

    def reply(tokens, **options):
        choices = iter(tokens)
        monkeypatch.setattr(Sampler, "choose", lambda *_: next(choices))
        return model.generate("a", **options)

    return reply


def test_greedy_tokens_are_those_that_onnx_runtime_ranks_first(model):
    reply = model.generate(prompt(5), max_tokens=7)
    assert "".join(reply) == reply.text
    assert (len(reply.tokens), reply.finish_reason) == (7, "max_tokens")
    logits = Seeded(tied=False).logits(prompt(5) + reply.tokens)[4:-1]
    assert (logits.max(axis=1) - logits[range(7), reply.tokens]).max() < 10 * SAME_SUMS


def test_text_streams_in_whole_characters(saying):
    assert list(saying([*"é😀!".encode(), END])) == ["é", "😀", "!"]
    assert list(saying([0xFF, START, 0x41, 0xC3, END])) == ["\ufffd", "A", "\ufffd"]
    assert list(saying("a😀".encode(), max_tokens=3)) == ["a"]


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        ("bc", ["a", "ba"], "stop"),
        ("abc", ["ab"], "stop"),
        (["cd", "abcd"], ["ab"], "stop"),
        ("de", [*"ababc", "d"], "end"),
        ("a", [], "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(saying, stop, pieces, reason):
    reply = saying([*b"ababcd", END], stop=stop)
    assert (list(reply), reply.finish_reason) == (pieces, reason)


def test_a_conversation_computes_only_what_is_new(model, gguf_file):
    messages = [{"role": "user", "content": "the first"}]
    first = model.chat(messages, max_tokens=4)
    messages += [{"role": "assistant", "content": "".join(first)}, {"role": "user", "content": "a"}]
    second = model.chat(messages, max_tokens=4)
    fresh = model.chat(messages, max_tokens=4, sequence=model.sequence())
    assert list(second) == list(fresh)
    assert (first.reused, fresh.reused) == (0, 0)
    assert second.reused >= len(first.prompt)


def test_a_reply_that_is_abandoned_leaves_its_cache_to_the_next(model):
    next(model.generate(prompt(9)))
    list(reply := model.generate(prompt(9), max_tokens=1))
    assert reply.reused == 8


def test_replies_that_interleave_do_not_disturb_each_other(model):
    def replies(**options):
        return [model.generate(prompt(6, n), max_tokens=8, **options) for n in range(3)]

    expected = ["".join(reply) for reply in replies()]
    for group in replies(), replies(sequence=model.sequence()):
        while any([next(reply, None) for reply in group]):  # noqa: C419
            pass
        assert [reply.text for reply in group] == expected


def test_threads_share_one_model(model):
    def reply(seed):
        options = {"max_tokens": 20, "temperature": 1, "seed": seed, "sequence": model.sequence()}
        return "".join(model.generate(prompt(9, seed), **options))

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(reply, range(8)))
    assert texts == list(map(reply, range(8)))
    assert len(set(texts)) == 8


def test_a_sequence_can_be_cut_and_cloned(model):
    sequence = model.sequence()
    sequence.feed([1, 2, 3])
    clone, expected = sequence.clone(), sequence.feed([4])
    sequence.feed([5, 6])
    sequence.truncate(3)
    assert np.array_equal(sequence.feed([4]), expected)
    assert np.array_equal(clone.feed([4]), expected)
    assert sequence.tokens == clone.tokens == [1, 2, 3, 4]


def test_a_prompt_that_is_interrupted_part_way_appends_nothing(model, monkeypatch):
    sequence, other = model.sequence(), model.sequence()
    run = sequence.session.run

    def interrupted(*inputs):
        run(*inputs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sequence.session, "run", interrupted)
        sequence.feed(prompt(400))
    assert np.array_equal(sequence.feed([2, 3]), other.feed([2, 3]))


def test_the_context_ends_a_reply_and_refuses_a_prompt(gguf_file):
    model = nnweave_llm.load(gguf_file, threads=1, context_length=8)
    reply = model.generate(prompt(5))
    list(reply)
    assert (len(reply.tokens), reply.finish_reason) == (4, "context")
    with pytest.raises(InputError, match="9 tokens do not fit in the model's context of 8"):
        model.generate(prompt(9))
    (sequence := model.sequence()).feed(prompt(8))
    with pytest.raises(InputError, match="9 tokens do not fit"):
        sequence.feed([1])


@pytest.mark.parametrize("tokens", [[], [-1], [len(TOKENS)], [1.0], [[1]], "ab", b"ab", 3, [2**70]])
def test_bad_tokens_are_refused(model, tokens):
    with pytest.raises(InputError):
        model.sequence().feed(tokens)


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": x} for x in (-1, math.nan, math.inf, "1")),
        *({"top_k": 1.5}, {"top_p": 2}, {"min_p": -1}, {"seed": -1}, {"max_tokens": True}),
        *({"stop": ""}, {"stop": [1]}, {"max_new_tokens": 3}, {"sequence": [1]}),
    ],
    ids=str,
)
def test_bad_options_are_refused_at_the_call(model, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        model.generate("a", **options)


def test_a_closed_model_refuses_work(model):
    with model:
        list(model.generate("a", max_tokens=1))
    with pytest.raises(nnweave.Error, match="closed"):
        list(model.generate("a", max_tokens=1))


@pytest.mark.parametrize("seed", range(40))
def test_filters_keep_what_their_definitions_say(seed):
    rng = np.random.default_rng(seed)
    logits = np.float32(rng.normal(0, 1, 2000))
    temperature, top_k = rng.uniform(0.2, 2), int(rng.choice([0, 1, 3, 40, 9000]))
    top_p, min_p = rng.choice([0, 0.5, 0.95, 1]), rng.choice([0, 0.05, 1])
    ranked = np.argsort(-logits)[: top_k or None]
    p = np.exp(logits[ranked].astype(float) / temperature)
    p /= p.sum()
    is_kept = ((np.cumsum(p) - p < top_p) | (top_p == 1) | (p == p[0])) & (p >= min_p * p[0])
    weights = Sampler(temperature, top_k, top_p, min_p).weights(logits)
    assert sorted(ranked[is_kept]) == np.flatnonzero(weights).tolist()


def test_samples_follow_the_probabilities():
    sampler, logits = Sampler(temperature=2, seed=0), np.full(601, -np.inf, np.float32)
    logits[[0, 3, 600]] = 0, 2, 4
    shares = np.bincount([sampler.choose(logits) for _ in range(4000)]) / 4000
    expected = np.exp(logits / 2) / np.exp(logits / 2).sum()
    assert shares[1] == 0
    assert abs(shares - expected).max() < 0.03  # four standard errors
    assert Sampler(temperature=1e-300).choose(logits) == 600
    with pytest.raises(ExecutionError, match="nan"):
        Sampler().choose(np.float32([1, np.nan]))


def test_the_command_replies_continues_and_chats(model, gguf_file):
    def generate(*arguments, **options):
        words = ["generate", str(gguf_file), "--threads=1", "--max-tokens=5", *arguments]
        result = CliRunner().invoke(main, words, catch_exceptions=False, **options)
        assert result.exit_code == 0, result.output
        return result.stdout_bytes.decode().replace("\r\n", "\n"), result.stderr

    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    first = "".join(model.chat(messages, max_tokens=5))
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "b"}]
    second = "".join(model.chat(messages, max_tokens=5))
    assert generate("a", "--system=s")[0] == first + "\n"
    text, notes = generate("--system=s", input="a\n\nb\n")
    assert text == f"{first}\n{second}\n"
    assert "reused; reply: 5 tokens at " in notes
    sampled = "".join(model.generate("a", max_tokens=5, temperature=1, seed=0))
    assert generate("-", "--raw", "--temperature=1", "--seed=0", input="a")[0] == sampled + "\n"


def test_an_option_of_none_is_its_default(saying):
    assert list(saying([*b"ab", END], stop=None, temperature=None, top_k=None)) == ["a", "b"]


def test_a_stop_string_may_spell_a_special_token(saying):
    reply = saying([*b"a<", START, *b"b", END], stop="<|im_start|>")
    assert ("".join(reply), reply.finish_reason) == ("a<", "stop")


def test_a_reply_can_be_closed_as_it_computes(model, monkeypatch):
    def choose(*_):
        closing.append(pool.submit(reply.close))
        reply.close()  # as the handler of a signal would
        return ord("a")

    monkeypatch.setattr(Sampler, "choose", choose)
    reply, closing = model.generate(prompt(9), max_tokens=5), []
    with ThreadPoolExecutor(1) as pool:
        assert (list(reply), reply.finish_reason) == (["a"], None)
    assert [each.result() for each in closing] == [None]


def test_a_reply_that_outlasts_its_model_does_not_reopen_it(model):
    reply = model.generate(prompt(9), max_tokens=20)
    next(reply)
    model.close()
    list(reply)
    with pytest.raises(ExecutionError, match="closed"):
        model.generate(prompt(9))


def test_another_models_sequence_is_refused(model, gguf_file):
    with pytest.raises(ConfigError, match="this model's"):
        model.generate("a", sequence=nnweave_llm.load(gguf_file, threads=1).sequence())


def test_odd_arguments_get_our_errors(model):
    with pytest.raises(ConfigError, match="variables"):
        model.chat([{"role": "user", "content": "a"}], variables={1: 2})
    for tokens in 65, ["a"], np.array([[65, 66]]):
        with pytest.raises(InputError, match="list of token ids"):
            model.tokenizer.decode(tokens)
    assert model.tokenizer.decode([]) == ""


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_the_command_refuses_input_that_is_no_text(gguf_file, arguments):
    words = ["generate", str(gguf_file), "--threads=1", *arguments]
    result = CliRunner().invoke(main, words, input=b"a\xff\n", catch_exceptions=False)
    assert (result.exit_code, "not valid text" in result.stderr) == (1, True)
