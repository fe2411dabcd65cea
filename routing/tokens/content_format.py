"""Tells whether a chat template takes a message's content as one string or as a list of parts.

vLLM passes parts exactly when the template loops over them. Like vLLM, this goes by names and
ignores their scopes: agreeing with it matters more than being right about the template.
vLLM 0.35 follows `messages` into a namespace, as this does; 0.32 does not.
"""

from collections.abc import Iterator

from jinja2 import nodes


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
