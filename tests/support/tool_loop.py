"""An agent's tool loop in the forms that Claude Code and Codex give it, with a reminder a turn."""

from pathlib import Path

SYSTEM_FIRST = Path(__file__).with_name("system_first_template.jinja")
READ = {"name": "read", "description": "Reads a file."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def reminder(turn):
    return f"<system-reminder>Reminder {turn}.</system-reminder>"


def _file(task, turn, lines):
    return "".join(f"line {line} of file {turn} in {task}\n" for line in range(lines))


def claude_code(task, turns, lines=20):
    """The body of /v1/messages after this many calls."""
    messages = [{"role": "user", "content": [{"type": "text", "text": f"Do {task}."}]}]
    for turn in range(turns):
        call = {"type": "tool_use", "id": f"t{turn}", "name": "read", "input": {"path": f"{turn}"}}
        text = _file(task, turn, lines)
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": text}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": [{"type": "text", "text": reminder(turn)}]},
        ]
    billing = f"x-anthropic-billing-header: cch={turns}"
    return {
        "system": [{"type": "text", "text": text} for text in (billing, f"You work on {task}.")],
        "tools": [READ | {"input_schema": SCHEMA}],
        "messages": messages,
        "max_tokens": 1,
    }


def codex(task, turns, lines=20):
    """The body of /v1/responses after this many calls."""

    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [message("developer", "You may read."), message("user", f"Do {task}.")]
    for turn in range(turns):
        call = {"call_id": f"t{turn}", "name": "read", "arguments": f'{{"path": "{turn}"}}'}
        output = {"call_id": f"t{turn}", "output": _file(task, turn, lines)}
        items += [
            {"type": "function_call", **call},
            {"type": "function_call_output", **output},
            message("developer", reminder(turn)),
        ]
    return {
        "instructions": f"You work on {task}.",
        "tools": [READ | {"type": "function", "parameters": SCHEMA}, {"type": "web_search"}],
        "input": items,
        "max_output_tokens": 1,
        "store": False,
    }


FORMS = {"/v1/messages": claude_code, "/v1/responses": codex}


async def run_loop(gateway, path, task, turns, lines=20):
    """Return the records of a whole session."""
    records = []
    for turn in range(turns):
        reply = await gateway.post(path, FORMS[path](task, turn, lines))
        assert reply.status_code == 200, reply.text
        records.append(await gateway.record_of(reply))
    return records


def share_of_possible_hits(records, block):
    """Each turn could find the whole blocks of the prompt before it."""
    possible = sum(record["prompt_tokens"] // block * block for record in records[:-1])
    return sum(record["cached_tokens"] for record in records[1:]) / possible


def worst_forecast(records):
    """The largest error of a forecast, as a share of its prompt."""
    return max(
        abs(each["expected_cached_tokens"] - each["cached_tokens"]) / each["prompt_tokens"]
        for each in records
    )
