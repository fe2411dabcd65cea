"""`prefixgate tokens`: what the model would see of a request, without sending it."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import click

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import TokenSettings
from prefixgate.config.text import decode_text
from prefixgate.replicas.tokenizer_files import load_renderer, tokenizer_source
from prefixgate.replicas.wording import some
from prefixgate.routing.prompt.detokenizer import marked_text, pieces, printable
from prefixgate.routing.prompt.options import RenderError, TokenizerUnavailable
from prefixgate.routing.prompt.renderer import Rendered, Renderer
from prefixgate.routing.prompt.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant")
_MAX_REQUEST_BYTES = 2**28


class _BadRequest(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # It may quote the request.


@dataclass(frozen=True)
class _Note:
    name: str
    message: str


@click.command("tokens", no_args_is_help=True)
@click.argument("request", type=click.File("rb"), required=False)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="A settings file, from which the model's tokenizer and engine flags are taken.",
)
@click.option(
    "--model",
    metavar="NAME",
    help="The name of a model in --config. Without --config, a hub id, a folder or `sim`.",
)
@click.option("--prompt", help="A completion's prompt, in place of REQUEST.")
@click.option(
    "--message",
    "messages",
    multiple=True,
    metavar="[ROLE:]TEXT",
    help="A chat message, in place of REQUEST. Repeat it for more messages. The default role is "
    "user.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    request: BinaryIO | None,
    config: Path | None,
    model: str | None,
    prompt: str | None,
    messages: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show a request's rendered prompt and token ids, without sending it.

    REQUEST is a JSON file, by default standard input: the body of a chat, completion or /generate
    request, or one line of a batch file. Special tokens are shown in double brackets.
    """
    if config is None and not model:
        raise click.UsageError("name the tokenizer with --config CONFIG or --model NAME")
    body = _body(request, prompt, messages)
    chosen, policy = _model(config, model, body)
    try:
        renderer = load_renderer(chosen)
    except TokenizerUnavailable as error:
        raise SettingsError(printable(str(error))) from error
    tokenizer, rendered = renderer.tokenizer, _render(renderer, body)
    outcome = _double_bos_outcome(rendered, body, tokenizer, policy)
    if_doubled = f"With `tokens.double_bos: {policy}` {outcome}."
    results = [(one, list(_notes(one, tokenizer, if_doubled))) for one in rendered]
    if as_json:
        prompts = [_as_data(one, notes, tokenizer) for one, notes in results]
        names = {"model": chosen.name, "tokenizer": tokenizer_source(chosen)}
        click.echo(json.dumps({**names, "prompts": prompts}))
        return
    for number, (one, notes) in enumerate(results, 1):
        title = f"Prompt {number} of {len(results)}" if len(results) > 1 else "Prompt"
        _print(one, notes, tokenizer, title)


def _body(file: BinaryIO | None, prompt: str | None, messages: tuple[str, ...]) -> dict[str, Any]:
    if (file is not None) + (prompt is not None) + bool(messages) > 1:
        raise click.UsageError("give only one of REQUEST, --prompt and --message")
    if prompt is not None:
        return {"prompt": prompt}
    if messages:
        return {"messages": [_message(text) for text in messages]}
    if file is None and sys.stdin.isatty():
        raise click.UsageError("give a REQUEST file, --prompt or --message, or pipe a request in")
    return _read(file or sys.stdin.buffer)


def _message(text: str) -> dict[str, str]:
    role, colon, content = text.partition(":")
    if colon and role in _ROLES:
        return {"role": role, "content": content.removeprefix(" ")}
    return {"role": "user", "content": text}


def _read(file: BinaryIO) -> dict[str, Any]:
    name, data = getattr(file, "name", "<stdin>"), file.read(_MAX_REQUEST_BYTES + 1)
    if not 0 < len(data) <= _MAX_REQUEST_BYTES:
        raise _BadRequest(f"{name} is {'over 256 MiB' if data else 'empty'}: give one JSON request")
    try:
        body = json.loads(decode_text(data))
    except json.JSONDecodeError as error:
        raise _BadRequest(
            f"{name}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "Give one request, as JSON."
        ) from error
    except UnicodeError as error:
        raise _BadRequest(f"{name} is not UTF-8 or UTF-16 ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise _BadRequest(f"{name} cannot be read as JSON: {error}") from error
    if not isinstance(body, dict):
        raise _BadRequest(f"{name} must hold one JSON object, the body of a request")
    batched = body.get("body")
    return batched if isinstance(batched, dict) else body


def _model(
    config: Path | None, name: str | None, body: dict[str, Any]
) -> tuple[ModelSettings, str]:
    """The model, and the value of `tokens.double_bos`."""
    if config is None:
        return ModelSettings(name=name or ""), TokenSettings().double_bos
    settings = load_settings(config)
    # The request may name an adapter, which has its base model's tokenizer.
    wanted = name or (body.get("model") if len(settings.models) > 1 else settings.models[0].name)
    for model in settings.models:
        if model.name == wanted:
            return model, settings.tokens.double_bos
    names = ", ".join(model.name for model in settings.models)
    raise _BadRequest(f"choose one of the models in {config} with --model: {names}")


def _render(renderer: Renderer, body: dict[str, Any]) -> list[Rendered]:
    if "messages" in body and "system" in body:
        raise _BadRequest("a top-level `system` is not read: make it a message of role system")
    given = [
        key for key in ("messages", "prompt", "text", "input_ids") if body.get(key) is not None
    ]
    if len(given) != 1:
        raise _BadRequest(
            "the request needs exactly one of `messages` (chat), `prompt` (completion), "
            "`text` or `input_ids` (/generate)"
        )
    try:
        if given == ["messages"]:
            return [renderer.chat(body)]
        return renderer.completion({**body, "prompt": body[given[0]]})
    except RenderError as error:
        raise _BadRequest(f"the request cannot be rendered: {error}") from error


def _notes(prompt: Rendered, tokenizer: Tokenizer, if_doubled: str) -> Iterator[_Note]:
    bos = tokenizer.bos_id
    if prompt.ids[:2] == [bos, bos]:
        yield _Note("double_bos", f"The prompt starts with two BOS tokens. {if_doubled}")
    elif tokenizer.added_before[:1] == (bos,) and prompt.ids[:1] != [bos]:
        yield _Note(
            "missing_bos",
            f"The prompt does not start with the BOS (id {bos}) that this tokenizer adds to text. "
            "The gateway only records that, whatever `tokens.double_bos` says.",
        )
    if prompt.media:
        yield _Note("media", "The engine puts placeholder ids where <media:...> stands.")
    elif not prompt.exact:
        yield _Note("inexact", "The engine's ids may differ, through media or its length limit.")
    if outside := [id_ for id_ in dict.fromkeys(prompt.ids) if not tokenizer.token(id_)]:
        yield _Note("unknown_id", f"The id {outside[0]} is not in the tokenizer's vocabulary.")


def _double_bos_outcome(
    prompts: list[Rendered], body: dict[str, Any], tokenizer: Tokenizer, policy: str
) -> str:
    """What the gateway does with the request, if one of its prompts starts with two."""
    bos, asked = tokenizer.bos_id, body.get("add_special_tokens")
    adds = body.get("messages") is None if asked is None else asked
    as_ids = not any(prompt.text for prompt in prompts)
    unchanged = "the gateway sends it unchanged"
    if tokenizer.added_before[:1] != (bos,) or not (adds or as_ids):
        return f"{unchanged}, since the tokenizer added neither"
    if policy == "reject":
        return "the gateway answers 400"
    if policy == "warn":
        return f"{unchanged} and records a warning"
    obstacles = {
        "ids are never changed": as_ids,
        "the request sets `add_special_tokens`": asked is not None,
        "the tokenizer adds more than a BOS": tokenizer.added_before[1:] or tokenizer.added_after,
        "other prompts need the added BOS": any(one.ids[:2] != [bos, bos] for one in prompts),
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        return f"{unchanged}, since {reason}"
    return "the gateway sets `add_special_tokens: false`, which drops the first"


def _as_data(prompt: Rendered, notes: list[_Note], tokenizer: Tokenizer) -> dict[str, Any]:
    ids = prompt.ids
    return {
        "text": prompt.text or tokenizer.decode(ids),
        "prompt_token_ids": ids,
        "prompt_tokens": len(ids),
        "pieces": pieces(tokenizer, ids),
        "special_positions": [i for i, id_ in enumerate(ids) if id_ in tokenizer.special_ids],
        "exact": prompt.exact,
        "notes": [asdict(note) for note in notes],
    }


def _print(prompt: Rendered, notes: list[_Note], tokenizer: Tokenizer, title: str) -> None:
    count = len(prompt.ids)
    text = marked_text(tokenizer, prompt.ids)
    encoding = sys.stdout.encoding
    click.secho(f"{title}, {some(count, 'token')}", bold=True)
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    click.secho("Ids", bold=True)
    click.echo(prompt.ids)
    for note in notes:
        click.secho(f"{note.name}: {note.message}", fg="yellow")
