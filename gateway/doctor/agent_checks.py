"""Checks of what coding agents need: tool calls, reasoning, and late system messages."""

import asyncio

from prefixgate.config.engine_args import flag_values
from prefixgate.gateway.doctor.engine import ExaminedEngine, json_of
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.upstream.errors import Declined
from prefixgate.gateway.relay.upstream.traits import roles_moved_to_top
from prefixgate.gateway.routes import CHAT
from prefixgate.replicas.launch.command import environment
from prefixgate.replicas.launch.parsers import TOOL_FLAGS, reasoning_parser_for, tool_parser_for
from prefixgate.replicas.tokenizer_files import chat_templates

_WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
_ASKING_FOR_A_CALL = {
    "messages": [{"role": "user", "content": "Call get_weather for Paris."}],
    "tools": [{"type": "function", "function": _WEATHER}],
    "tool_choice": "auto",
    "chat_template_kwargs": {"enable_thinking": False},
    "temperature": 0,
    "max_tokens": 64,
}
_NO_CHAT = "It answers no chat"


async def tools(engine: ExaminedEngine) -> Finding:
    if (CHAT, False) not in engine.answers:
        return Finding("tools", Level.SKIPPED, _NO_CHAT)
    try:
        reply = json_of(await engine.post(CHAT.path, _ASKING_FOR_A_CALL))
    except Declined as error:
        if engine.replica.launched and engine.model.tool_parser == "off":
            return Finding("tools", Level.SKIPPED, "It takes no tools, as `tool_parser` is off")
        cost = "Coding agents and other clients that send tools get 400."
        return Finding("tools", Level.WARNING, str(error), cost, await _parser_advice(engine))
    match reply:
        case {"choices": [{"message": {"tool_calls": [_, *_]}}]}:
            return Finding("tools", Level.OK, "It calls a tool")
        case {"choices": [{"message": {"content": str(text)}, "finish_reason": "stop"}]} if (
            "get_weather" in text and any(mark in text for mark in "{<[")
        ):
            seen = f"It wrote what looks like a call as plain text: {text}"
            cost = "Its tool parser may not be the model's, and agents would then see no calls."
            return Finding("tools", Level.WARNING, seen, cost, await _parser_advice(engine))
    return Finding("tools", Level.OK, "It takes tools, though the model did not call one")


async def reasoning(engine: ExaminedEngine) -> Finding:
    if (answer := engine.answers.get((CHAT, True))) is None:
        return Finding("reasoning", Level.SKIPPED, _NO_CHAT)
    texts = answer.editor.checkpoint()[0].texts
    named = flag_values(engine.model.engine_args, "--reasoning-parser") is not None
    if texts.keys() - {"content"} or (engine.replica.launched and named):
        return Finding("reasoning", Level.OK, "It has a reasoning parser")
    parser = reasoning_parser_for(await _templates(engine))
    if parser is None and "<think>" not in str(texts.get("content")):
        return Finding("reasoning", Level.OK, "The model shows no sign of reasoning")
    return Finding(
        "reasoning",
        Level.WARNING,
        "The model seems to reason, and the engine does not set that apart",
        "Clients get its reasoning as part of the answer.",
        f"Start it with --reasoning-parser {parser or 'NAME'}.",
    )


async def late_system(engine: ExaminedEngine) -> Finding:
    if (CHAT, False) not in engine.answers:
        return Finding("late_system", Level.SKIPPED, _NO_CHAT)
    moved = sorted(set().union(*(await roles_moved_to_top(engine.endpoint)).values()))
    if not moved:
        return Finding("late_system", Level.OK, "It leaves a late system message in its place")
    seen = f"It would move a late {' or '.join(moved)} message to the top of the prompt"
    if engine.settings.tokens.late_system == "fix":
        return Finding("late_system", Level.OK, f"{seen}, which the gateway prevents")
    cost = "Each turn of an agent that sends such messages computes its whole history again."
    return Finding("late_system", Level.WARNING, seen, cost, "Set `tokens.late_system: fix`.")


async def _parser_advice(engine: ExaminedEngine) -> str:
    parser = tool_parser_for(await _templates(engine))
    flags = TOOL_FLAGS.replace("NAME", parser or "NAME")
    advice = (
        f"Set `tool_parser`, which adds {flags}."
        if engine.replica.launched
        else f"Start it with {flags}."
    )
    return advice if parser else f"{advice} vLLM's manual gives the name for each model."


async def _templates(engine: ExaminedEngine) -> list[str]:
    model = engine.model
    return await asyncio.to_thread(chat_templates, model, environment(model), ask_hub=False)
