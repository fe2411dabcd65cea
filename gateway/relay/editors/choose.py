"""Chooses the editor for a request's reply."""

from prefixgate.gateway.relay.editors.blocks import BlockKind, MessagesEditor
from prefixgate.gateway.relay.editors.completion import (
    NOTHING_ADDED,
    CompletionEditor,
    plan_additions,
)
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.routes import Kind

# For each value of `retry.hold_back`, the blocks from which a reply is held until it is whole.
_HELD_FROM = {
    "nothing": frozenset[BlockKind](),
    "calls": frozenset({BlockKind.CALL}),
    "reasoning": frozenset({BlockKind.CALL, BlockKind.REASONING}),
}


def new_editor(progress: Progress, hold_back: str = "nothing") -> Editor:
    route, fields, n = progress.request.route, progress.request.body.fields, progress.n
    if (tokens := route.kind is Kind.TOKENS) or route.returns_ids:
        prompts, model = len(progress.prompts), progress.target.model if progress.target else None
        if model and model.openai:
            additions = NOTHING_ADDED
        else:
            additions = plan_additions(
                fields,
                chat=route.chat,
                choices=prompts * n,
                tokens=tokens,
                spans=bool(model and model.settings.control),
            )
        return CompletionEditor(additions, chat=route.chat, prompts=prompts, n=n, tokens=tokens)
    if route.kind is Kind.RESPONSES:
        return ResponsesEditor(fields, _HELD_FROM[hold_back])
    if route.kind is Kind.MESSAGES:
        return MessagesEditor(_HELD_FROM[hold_back])
    return Editor()
