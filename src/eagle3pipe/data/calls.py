"""Tool calls and tool definitions in their many spellings, brought into the form that templates get."""

from typing import Any

from eagle3pipe.data.columns import as_fields, as_list, as_text, first_of, is_blank, plain_name
from eagle3pipe.data.rows import BadRow, parse_json, quoted

Call = dict[str, Any]

CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
_NAMES = ("name", "tool_name")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_BESIDE_ARGUMENTS = {*_NAMES, *CALL_IDS, "type", "index", "status", "cache_control", "thought_signature"}
_SCHEMAS = ("input_schema", "parameters_json_schema")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def read_calls(value: object) -> list[Call]:
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith(_OPEN):
        value = [parse_json(text.partition(_CLOSE)[0], "a tool call") for text in value.split(_OPEN)[1:]]
    return [_read_call(as_fields(call, "a tool call")) for call in as_list(value, "a tool call")]


def calls_in_text(text: str) -> tuple[str, list[Call]]:
    """The rest of the text, and the calls that stand in it between `<tool_call>` tags."""
    before, *tagged = text.split(_OPEN)
    pieces = [each.partition(_CLOSE) for each in tagged]
    try:
        calls = [call for inside, _, _ in pieces for call in read_calls(inside)]
    except BadRow:  # the tags hold some other notation, which stays text
        return text, []
    return before.rstrip() + "".join(after.rstrip() for _, _, after in pieces), calls


def _read_call(fields: dict[str, Any]) -> Call:
    function = as_fields(fields.get("function") or fields, "a tool call's function")
    name, arguments = first_of(function, _NAMES), first_of(function, _ARGUMENTS)
    if not isinstance(name, str) or not name:
        raise BadRow("wrong type", f"a tool call needs a name, and is {quoted(fields)}")
    if arguments is None:  # an unknown field may hold them, and the call must not pass for one without any
        for key, value in (fields | function).items():
            if key not in _BESIDE_ARGUMENTS and key != "function" and not is_blank(value):
                raise BadRow("unknown content", f"a tool call has {quoted(key)}; name it `arguments`")
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):  # vLLM, too, parses them before it renders them
        arguments = parse_json(arguments, f"the arguments of {quoted(name)}")
    identifier = as_text(first_of(fields, CALL_IDS), "a tool call's id")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(value: object) -> list[dict[str, Any]]:
    tools = []
    for tool in [] if value is None else as_list(value, "the list of tools"):
        declared = as_fields(tool, "a tool").get("function_declarations")  # Gemini groups them
        tools += [_read_tool(each) for each in as_list(declared or tool, "a tool")]
    return tools


def _read_tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or is_blank(function.get("name")):
        raise BadRow("wrong type", f"a tool needs a name, and is {quoted(tool)}")
    if "function" in tool:
        return dict(tool)
    function = {
        "parameters" if plain_name(key) in _SCHEMAS else key: entry
        for key, entry in tool.items()
        if key != "cache_control"
        and not (entry is None and plain_name(key) in ("parameters", *_SCHEMAS))
        and (key, entry) not in (("type", "function"), ("type", "custom"))
    }
    return {"type": "function", "function": function}
