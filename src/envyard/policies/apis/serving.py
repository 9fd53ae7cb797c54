"""What the gateway's ends of the APIs share: fields in the chat shape, and OpenAI's tools as functions."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from envyard.core.types import Constraints
from envyard.policies.apis.base import Json
from envyard.util.messages import BadCall, read_arguments

HOSTED_TOOLS = (  # which only their provider can run, by the beginning of their types
    *("web_search", "web_fetch", "file_search", "tool_search"),
    *("code_interpreter", "code_execution", "image_generation", "mcp"),
)
FULL = (
    "This model's maximum context length is reached: the prompt is too long, and exceeds the context window."
)
_USUAL_NAMESPACE = "functions"


def function(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": schema},
    }


def constraints_of(stop: str | list[str] | None, choice: str | Json | None, form: Json | None) -> Constraints:
    """Build constraints from fields in the chat shape, without those that ask for nothing."""
    stops = [stop] if isinstance(stop, str) else stop or []
    if not all(isinstance(each, str) for each in stops):
        raise ValueError("a stop sequence must be text")
    match choice:
        case None | "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
            pass
        case _:
            raise ValueError(f"the tool_choice {choice} cannot be passed on")
    if form and form["type"] not in ("text", "json_object", "json_schema"):
        raise ValueError(f"the response format {form['type']} cannot be passed on")
    given = {
        "stop": [*filter(None, stops)],
        "tool_choice": choice != "auto" and choice,
        "response_format": form and form["type"] != "text" and form,
    }
    return {name: value for name, value in given.items() if value}


def named(tool: str) -> Json:
    """The choice of one tool."""
    return {"type": "function", "function": {"name": tool}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Parts in the chat shape, as one text if that is all that they are."""
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


class Offered(NamedTuple):
    tool: Json
    namespace: str | None = None

    @property
    def name(self) -> str:
        """The tool's name as the model knows it."""
        return flat_name(self.tool["name"], self.namespace)

    @property
    def is_custom(self) -> bool:
        return bool(self.tool["type"] == "custom")

    def as_function(self) -> Json:
        if not self.is_custom:
            return function(self.name, self.tool.get("description"), self.tool.get("parameters"))
        form: Json = self.tool.get("format") or {}
        grammar = form.get("grammar", form).get("definition")
        about = "The tool's whole input." + (f" It follows this grammar:\n{grammar}" if grammar else "")
        properties = {"input": {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": ["input"]}
        return function(self.name, self.tool.get("description"), schema)


def offered(tools: Iterable[Json], namespace: str | None = None) -> Iterator[Offered]:
    """List the tools that the agent runs itself."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from offered(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            yield Offered(tool, namespace)
        elif not tool["type"].startswith(HOSTED_TOOLS):
            raise ValueError(f"a tool of the type {tool['type']} cannot be passed on")


def hosted(tools: Iterable[Json]) -> list[str]:
    return [tool["type"] for tool in tools if (tool.get("type") or "").startswith(HOSTED_TOOLS)]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != _USUAL_NAMESPACE else name


def input_of(arguments: str) -> str:
    """A custom tool's input. Arguments of another shape go to it as they are, so that it can object."""
    with suppress(BadCall):
        if isinstance(text := read_arguments(arguments).get("input"), str):
            return text
    return arguments
