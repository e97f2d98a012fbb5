"""The tokenizer in a folder's tokenizer.json, with the chat template beside it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import ModelSource
from nnweave_llm.folder.config import DecoderConfig, parse_json
from nnweave_llm.settings import Settings
from nnweave_llm.text.pieces import SPACE, byte_level_piece, compile_tokenizer, sentencepiece_piece
from nnweave_llm.text.tokenizer import AddedToken, Tokenizer


def read_tokenizer(folder: ModelSource, config: DecoderConfig) -> Tokenizer:
    spec = parse_json(folder.read("tokenizer.json"), "tokenizer.json").get("", dict)
    settings, generation = (
        parse_json(_optional(folder, name) or b"{}", name)
        for name in ("tokenizer_config.json", "generation_config.json")
    )
    try:
        template = _optional(folder, "chat_template.jinja").decode() or _template(settings)
        variables = {
            name: str(token["content"] if isinstance(token, dict) else token)
            for name in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := settings.find(name))
        }
        ends = [config.end_tokens, generation.find("eos_token_id")]
        return _tokenizer(spec, template, variables, ends)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the files of its tokenizer are damaged: {error!r}") from error


def _tokenizer(
    spec: dict[str, Any], template: str, variables: dict[str, str], ends: list[Any]
) -> Tokenizer:
    added = {
        x["content"]: AddedToken(int(x["id"]), x["special"], x["lstrip"], x["rstrip"])
        for x in spec.get("added_tokens", ())
    }
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, dict):
        spellings = {token: text for text, token in vocabulary.items()}
    else:
        spellings = {token: text for token, (text, _score) in enumerate(vocabulary)}
    decoders = {step["type"] for step in _steps(spec.get("decoder"))}
    if decoders.isdisjoint(("ByteLevel", "ByteFallback", "Metaspace")):
        raise UnsupportedError(f"the tokenizer's decoder is not supported: {sorted(decoders)}")
    to_bytes = byte_level_piece if "ByteLevel" in decoders else sentencepiece_piece

    # The package sees only the text between added tokens, so it cannot tell which comes first.
    steps = [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
    spacers = [x for x in steps if x["type"] == "Metaspace" and x.get("prepend_scheme") != "never"]
    first_only = [step for step in spacers if step.get("prepend_scheme") == "first"]
    for step in first_only:
        step["prepend_scheme"] = "never"
        step.pop("add_prefix_space", None)
    encode = compile_tokenizer(spec)

    def encode_plain(text: str, is_first: bool) -> list[int]:
        is_spaced = first_only and is_first and not text.startswith((" ", SPACE))
        return encode(" " + text if is_spaced else text)

    end_tokens = [x for end in ends for x in (end if isinstance(end, list) else [end])]
    end_tokens += [added[text].id for text in added.keys() & {variables.get("eos_token")}]
    return Tokenizer(
        encode_plain,
        lambda token: to_bytes(spellings.get(token, "")),
        added,
        start_tokens=list(_start_tokens(spec)),
        end_tokens=[token for token in end_tokens if isinstance(token, int)],
        adds_space=bool(spacers) or any(step["type"] == "Prepend" for step in steps),
        chat_template=template,
        template_variables=variables,
    )


def _steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The component itself, or those of a sequence."""
    if component and component["type"] == "Sequence":
        for members in (value for value in component.values() if isinstance(value, list)):
            for member in members:
                yield from _steps(member)
    elif component:
        yield component


def _start_tokens(spec: dict[str, Any]) -> Iterator[int]:
    for step in _steps(spec.get("post_processor")):
        for part in step["single"] if step["type"] == "TemplateProcessing" else ():
            if "SpecialToken" not in part:
                break
            yield from map(int, step["special_tokens"][part["SpecialToken"]["id"]]["ids"])


def _template(settings: Settings) -> str:
    if isinstance(named := settings.find("chat_template"), list):
        return next((str(x["template"]) for x in named if x["name"] == "default"), "")
    return settings.get("chat_template", str, "")


def _optional(folder: ModelSource, name: str) -> bytes:
    with suppress(ModelError):
        return folder.read(name)
    return b""
