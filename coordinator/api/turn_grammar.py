"""The grammar of a whole turn: any thinking, and then the answer or calls in the model's own format."""

from typing import Any, NamedTuple

from coordinator.api.chat_template import Function
from coordinator.api.grammars import Part, check_size, field_of, parts_of, quoted, schema_part
from coordinator.api.served_model import ServedModel
from coordinator.api.tool_formats import ARGS, END_CALL, END_THINK, THINK, Thinking, ToolFormat
from paged_engine.core.sampling_params import StructuredOutputsParams

_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Calls(NamedTuple):
    tool_format: ToolFormat
    functions: list[Function]
    required: bool
    parallel: bool


def turn_grammar(
    model: ServedModel, thinking: Thinking, wanted: StructuredOutputsParams | None, calls: Calls | None
) -> str:
    answer, field = (None, "tools") if wanted is None else (parts_of(wanted), field_of(wanted))
    if answer is not None and (calls is not None or thinking != "never"):
        model.grammars.compile(answer, field)  # alone first, so that a fault is laid at the right field
    return model.grammars.compile(_Writer(model).parts(thinking, answer, calls), "tools" if calls else field)


class _Writer:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def parts(self, thinking: Thinking, answer: list[Part] | None, calls: Calls | None) -> list[Part]:
        """Without a grammar for the `answer`, it is any text."""
        if answer is not None and thinking == "never" and calls is None:
            return answer
        rules, parts, ways = ["TEXT: /(?s:.+)/"], [], []
        if calls is not None:
            check_size([function.parameters for function in calls.functions], "tools")
            rules += self._calls(calls)
            parts += [{"name": f"tool_{i}"} | _arguments(f) for i, f in enumerate(calls.functions)]
            ways.append("calls")
        if calls is None or not calls.required:
            if answer is not None:
                name = answer[0].get("name") or "turn_answer"
                parts += [answer[0] | {"name": name}, *answer[1:]]
                ways.append(f"@{name}")
            elif calls is not None:
                rules += self._prose(calls.tool_format)
                ways = ["prose"] if calls.tool_format.shape != "bare" else ["calls", "prose"]
        rules.append(f"reply: {' | '.join(ways)}")
        if thinking == "never":
            rules.append("start: reply")
        else:
            thoughts = r"thoughts /\n{1,2}/?"
            opener = self._marker(THINK)
            rules += self._text_through("thoughts", END_THINK)
            if thinking == "maybe":
                rules.append(f"start: ({opener} {thoughts})? reply")
            else:  # The model may open the block itself, and any text covers that unless it is a token.
                again = "" if self._special_id(THINK) is None else f"{opener}? "
                rules.append(f"start: {again}{thoughts} reply")
        return [{"lark_grammar": "\n".join(rules)}, *parts]

    def _calls(self, calls: Calls) -> list[str]:
        """`calls`, and `opened`, which is what follows their first marker."""
        tool_format = calls.tool_format
        shape, opener = tool_format.shape, self._marker(tool_format.opener)
        if shape == "named":
            heads = [f"{quoted(function.name)} {self._marker(ARGS)}" for function in calls.functions]
        else:
            key = tool_format.arguments_key
            heads = [quoted(f'{function.name}", "{key}": ') for function in calls.functions]
        first, another = {
            "tagged": (rf'"\n" object "\n" {self._marker(END_CALL)}', rf'"\n" {opener} first'),
            "bare": ("object", ""),  # These models are taught one call a turn.
            "array": ('" "? "[" object', '", " object'),
            "named": ("function", f"{opener} function"),
        }[shape]
        more = f" ({another})*" if calls.parallel and another else ""
        if shape == "bare":
            opener = "" if self._special_id(tool_format.opener) is None else f"{opener}?"
        return [
            "function: " + " | ".join(f"{head} @tool_{i}" for i, head in enumerate(heads)),
            r'object: "{\"name\": \"" function "}"',
            f"first: {first}",
            f"opened: first{more}" + (' "]"' if shape == "array" else ""),
            f"calls: {opener} opened",
        ]

    def _prose(self, tool_format: ToolFormat) -> list[str]:
        """Any text, in which the start of a call binds the model to finish it."""
        if tool_format.shape == "bare":
            return [r"prose: /\s*[^{\s](?s:.*)/?"]
        return ["prose: TEXT? | lead opened", *self._text_through("lead", tool_format.opener)]

    def _text_through(self, rule: str, marker: str) -> list[str]:
        """The parser reads text, so a marker counts even if it is spelt out in place of its own token."""
        token_id = self._special_id(marker)
        as_token = "" if token_id is None else f" | TEXT? <[{token_id}]>"
        return [f"{rule}: spelt_{rule}{as_token}", f"spelt_{rule}[lazy]: TEXT? {quoted(marker)}"]

    def _marker(self, marker: str) -> str:
        token_id = self._special_id(marker)
        return quoted(marker) if token_id is None else f"<[{token_id}]>"

    def _special_id(self, marker: str) -> int | None:
        token_id = self._model.tokenizer.id_of(marker)
        return token_id if token_id is not None and self._model.grammars.is_special(token_id) else None


def _arguments(function: Function) -> Part:
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or {"properties": {}})
    properties, required = schema.get("properties"), schema.get("required", [])
    # A schema allows other properties unless it says otherwise, but no function expects them.
    if (
        schema.keys() <= _PLAIN_OBJECT_KEYS
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    ):
        schema["additionalProperties"] = False
    return schema_part(schema | {"x-guidance": {"lenient": not function.strict}}, "tools")
