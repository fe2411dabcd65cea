"""A Jinja chat template, run in a sandbox with what transformers offers to templates."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from prefixgate.routing.prompt.options import RenderError

Message = dict[str, Any]

# Put after the text to be continued, to find its end in the output. It is transformers' own
# spelling, since a template can act on it; the space shows whether the template trims.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "
# Arguments that transformers keeps for itself.
_NOT_FOR_TEMPLATES = frozenset(
    {"continue_final_message", "tokenize", "padding", "truncation", "max_length"}
)
_DICT_ATTRIBUTES = frozenset(dir(dict))


# A chat template takes a message's content either as one string or as a list of parts. vLLM passes
# parts exactly when the template loops over them. Like vLLM, this goes by names and ignores their
# scopes: agreeing with it matters more than being right about the template. vLLM 0.35 follows
# `messages` into a namespace, as this does; 0.32 does not.


def loops_over_content(template: nodes.Template) -> bool:
    lists = _aliases(template, "messages")
    loops = list(template.find_all(nodes.For))
    messages = {_name(loop.target) for loop in loops if _name(_source(loop.iter)) in lists}
    messages.discard(None)
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True

    in_macros = set()
    for macro in template.find_all(nodes.Macro):
        parameters = set(_content_parameters(template, macro, messages))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _name(loop.iter) in parameters:
                return True
    return any(_name(loop.iter) == "content" and id(loop) not in in_macros for loop in loops)


def _name(node: nodes.Node | None) -> str | None:
    """`x` or `x.y`, for a node that is a variable or a field of one."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=attr):
            return f"{name}.{attr}"
        case nodes.Getattr(node=owner, attr=attr) if base := _name(owner):
            return f"{base}.{attr}"
    return None


def _source(node: nodes.Node | None) -> nodes.Node | None:
    """What is left without filters, tests and slices: `x` of `x[1:] | reverse`."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _is_content(node: nodes.Node, messages: set[str | None]) -> bool:
    match _source(node):
        case nodes.Getattr(node=owner, attr="content"):
            return _name(owner) in messages
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _name(owner) in messages
    return False


def _aliases(template: nodes.Template, name: str) -> set[str]:
    """`name`, and every variable that is given all or part of it."""
    assignments = list(_assignments(template))
    known = {name}
    while more := {target for target, value in assignments if value in known} - known:
        known |= more
    return known


def _assignments(template: nodes.Template) -> Iterator[tuple[str, str | None]]:
    for assign in template.find_all(nodes.Assign):
        if (target := _name(assign.target)) is None:
            continue
        yield target, _name(_source(assign.node))
        if isinstance(assign.node, nodes.Call) and _name(assign.node.node) == "namespace":
            for field in assign.node.kwargs:
                yield f"{target}.{field.key}", _name(_source(field.value))


def _content_parameters(
    template: nodes.Template, macro: nodes.Macro, messages: set[str | None]
) -> Iterator[str]:
    """The macro's parameters to which some call passes a message's content."""
    names = [parameter.name for parameter in macro.args]
    for call in template.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            passed = [
                *zip(names, call.args, strict=False),
                *((k.key, k.value) for k in call.kwargs),
            ]
            yield from (name for name, value in passed if _is_content(value, messages))


class ChatTemplate:
    def __init__(self, source: str, now: Callable[[], datetime]) -> None:
        """Raises RenderError if `source` is not valid Jinja."""
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        try:
            tree = environment.parse(source)
            self.takes_parts = loops_over_content(tree)
            self._variables = meta.find_undeclared_variables(tree) - _NOT_FOR_TEMPLATES
            helpers = {"raise_exception": _raise, "strftime_now": lambda form: now().strftime(form)}
            self._template = environment.from_string(source, helpers)
            # Each rendering copies them, which is slow while they are a chain of maps.
            self._template.globals = dict(self._template.globals)
        except (TemplateError, SyntaxError) as error:
            raise RenderError(f"the chat template is not valid Jinja: {error}") from error
        self.knows_developer = '"developer"' in source or "'developer'" in source

    def render(
        self, messages: list[Message], arguments: Mapping[str, Any], tokens: Mapping[str, str]
    ) -> str:
        """`arguments` are those of transformers' `apply_chat_template`; `tokens` are by name."""
        variables = {"tools": None, "documents": None, **tokens}
        variables |= {name: arguments[name] for name in self._variables & arguments.keys()}
        if not arguments.get("continue_final_message"):
            return self._run(messages, variables)
        if arguments.get("add_generation_prompt"):
            raise RenderError("`continue_final_message` needs `add_generation_prompt: false`")
        last, unfinished = _with_end_mark(messages[-1])
        text = self._run([*messages[:-1], last], variables)
        before, mark, after = text.rpartition(_END_MARK.rstrip())
        if not mark or unfinished.strip() not in text:
            raise RenderError("the chat template drops the message that is to be continued")
        return before if after.startswith(" ") else before.rstrip()

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables, messages=messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RenderError(f"the chat template refused the request: {error}") from error


def _with_end_mark(message: Message) -> tuple[Message, str]:
    """A copy of the message with the mark after its last text, and that text."""
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + _END_MARK}, content
    parts = list(content)
    for index, part in reversed(list(enumerate(parts))):
        if "text" in part:
            parts[index] = {**part, "text": part["text"] + _END_MARK}
            return {**message, "content": parts}, part["text"]
    raise RenderError("`continue_final_message` needs text in the last message")


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """For `message.role`, Jinja would first look for an attribute, and fail slowly."""
        if type(obj) is not dict or attribute in _DICT_ATTRIBUTES:
            return super().getattr(obj, attribute)
        return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and prints them unchanged."""

    tags = {"generation"}  # noqa: RUF012  # Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
