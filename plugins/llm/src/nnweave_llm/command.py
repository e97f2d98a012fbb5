"""`nnweave generate`."""

import sys
from collections.abc import Iterator
from typing import Any

import click

from nnweave.errors import InputError
from nnweave_cli.console import is_terminal, note, printable
from nnweave_cli.options import ModelChoice, model_options
from nnweave_llm.generation import Generation
from nnweave_llm.model import LanguageModel, load

_CUT_SHORT = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}


@click.command("generate")
@model_options
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="The system message of the conversation.")
@click.option("--max-tokens", type=int, metavar="N", help="The most tokens in a reply.")
@click.option(
    "--stop", metavar="TEXT", multiple=True, help="End before this text. Repeat for more."
)
@click.option(
    "--temperature", type=float, metavar="T", help="Sample, in place of the likeliest token."
)
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="From the likeliest that add up to P.")
@click.option(
    "--min-p", type=float, metavar="P", help="From those at least P times as likely as the best."
)
@click.option("--seed", type=int, metavar="N", help="For the same samples each time.")
@click.option("--context-length", type=int, metavar="N", help="In place of the model's own.")
def command(
    model: ModelChoice,
    prompt: str | None,
    raw: bool,
    system: str | None,
    context_length: int | None,
    **options: Any,
) -> None:
    """Reply to PROMPT, or with none, chat: each line of standard input is a message.

    MODEL is a .gguf file, or an ONNX folder from ONNX Runtime GenAI's builder or optimum.
    A PROMPT of - is all of standard input. A model with no chat template continues PROMPT.
    The text goes to standard output, and the speed to standard error.
    """
    if raw and (prompt is None or system is not None):
        raise click.UsageError("--raw needs a PROMPT, and takes no --system")
    loading = {name: value for name, value in model.load_options().items() if value is not None}
    loaded = load(model.path, context_length=context_length, **loading)
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        return _chat(loaded, messages, options)
    prompt = "".join(_input_lines()) if prompt == "-" else prompt
    if raw or not (loaded.tokenizer.chat_template or messages):
        return _show(loaded.generate(prompt, **options))
    return _show(loaded.chat([*messages, {"role": "user", "content": prompt}], **options))


def _chat(model: LanguageModel, messages: list[dict[str, str]], options: dict[str, Any]) -> None:
    model.tokenizer.encode_chat([*messages, {"role": "user", "content": "Hi"}])  # fail early
    for line in _lines():
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = model.chat(asked, **options)
        except InputError as error:
            if not is_terminal(sys.stdin):
                raise
            note(f"Error: {error}")
            continue
        try:
            _show(reply)
        except KeyboardInterrupt:
            if not is_terminal(sys.stdin):
                raise
            reply.close()
            click.echo()
        messages = [*asked, {"role": "assistant", "content": reply.text}]


def _lines() -> Iterator[str]:
    if is_typed := is_terminal(sys.stdin):
        note("Ctrl-C stops a reply, and at the prompt ends the chat.")
    for line in _input_lines("> " * is_typed):
        if line.strip():
            yield line.rstrip("\r\n")


def _input_lines(cue: str = "") -> Iterator[str]:
    while sys.stdin:  # it is `None` if it was closed from the start
        click.echo(cue, nl=False, err=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise InputError(f"the standard input is not valid text: {error}") from error
        if not line:
            return
        yield line


def _show(reply: Generation) -> None:
    for piece in reply:
        if is_terminal(sys.stdout):  # the model's text must not steer the terminal
            piece = "".join(x if x in "\n\t" else printable(x) for x in piece)
        click.echo(piece, nl=False, color=True)
    click.echo()
    if reply.tokens:
        read, written = len(reply.prompt) - reply.reused, len(reply.tokens)
        speed = f"prompt: {read} tokens at {read / reply.prefill_seconds:.0f}/s"
        speed += f" and {reply.reused} reused" if reply.reused else ""
        speed += f"; reply: {written} tokens"
        speed += f" at {(written - 1) / reply.decode_seconds:.1f}/s" if written > 1 else ""
        note(speed + _CUT_SHORT.get(reply.finish_reason or "", ""))
