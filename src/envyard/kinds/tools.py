"""Typed functions as tools, and the environment that offers them."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Unpack, get_type_hints

import msgspec

from envyard.core.calling import maybe_await, name_of, needs_no_loop
from envyard.core.environment import Episode
from envyard.core.errors import InfraError, UsageError, suggest
from envyard.core.messages import BadCall, read_arguments
from envyard.core.plain import dumps
from envyard.core.types import Message, Score, Task, Transcript, failure_of
from envyard.kinds.dataset_env import Options, State
from envyard.kinds.rubric import Rubric
from envyard.kinds.tasks import Dataset
from envyard.kinds.turns import Conversation, MultiTurnEnv

_COUNTS = "tool_counts"
_ARGUMENT_DOC = re.compile(r"^(?:[ \t]+|:param )(\w+)(?: \(.*?\))?:\s+(.+)", re.MULTILINE)
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises):|:param )", re.MULTILINE)


class Tool:
    """A function with the schema that its signature and docstring imply."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        self.name = name_of(func)
        inner: Any = getattr(func, "func", func)
        parameters = inspect.signature(func).parameters
        self.takes_state = "state" in parameters
        doc = inspect.getdoc(inner) or ""
        try:
            hints = get_type_hints(inner if inspect.isroutine(inner) else inner.__call__, include_extras=True)
            fields = [
                (name, hints.get(name, Any), msgspec.NODEFAULT if p.default is p.empty else p.default)
                for name, p in parameters.items()
                if name not in ("state", *getattr(func, "keywords", ()))
                and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            self._arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
            _, definitions = msgspec.json.schema_components([self._arguments])
        except (TypeError, NameError) as error:
            raise UsageError(
                f"The tool {self.name}() has a parameter that JSON cannot give: {error}"
            ) from None
        schema = definitions.pop("Arguments")
        del schema["title"]
        if definitions:
            schema["$defs"] = definitions
        for name, description in _ARGUMENT_DOC.findall(doc):
            schema["properties"].get(name, {}).setdefault("description", description)
        described = {"name": self.name, "description": _SECTION.split(doc)[0].strip(), "parameters": schema}
        self.definition = {"type": "function", "function": described}

    def bind(self, text: str, state: State) -> dict[str, Any]:
        """The function's arguments, from the model's JSON."""
        try:
            given = msgspec.convert(read_arguments(text), self._arguments, strict=False)
        except msgspec.ValidationError as error:
            raise BadCall(f"bad arguments for {self.name}: {error}.") from None
        return msgspec.structs.asdict(given) | ({"state": state} if self.takes_state else {})


class ToolEnv(MultiTurnEnv):
    """The model calls `tools` until it replies without a call. A tool's `state` parameter is filled in.

    A wrong call or a tool's exception goes back to the model, and counts in the metric `tool_errors`.
    A tool raises `InfraError` when the fault is not the model's.
    """

    def __init__(
        self,
        dataset: Dataset | None = None,
        rubric: Rubric | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        max_turns: int = 10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(dataset, rubric, max_turns, **options)
        self._tools = {tool.name: tool for tool in map(Tool, tools)}
        if len(self._tools) < len(tools):
            raise UsageError(f"Two tools share a name: {', '.join(map(name_of, tools))}.")
        self.tool_defs = [tool.definition for tool in self._tools.values()]

    def episode(self, task: Task) -> Episode:
        return _ToolUse(self, task)

    @needs_no_loop
    async def env_response(self, messages: list[Message], state: State) -> list[Message]:
        calls = messages[-1].get("tool_calls") or []
        if not calls:
            state["done"] = True
        return [
            {"role": "tool", "tool_call_id": call["id"], "content": await self._run(call["function"], state)}
            for call in calls
        ]

    async def _run(self, call: dict[str, str], state: State) -> str:
        name, counts = call["name"], state[_COUNTS]
        counts["total_tool_calls"] += 1
        try:
            if name not in self._tools:
                raise BadCall(f'there is no tool "{name:.100}". {suggest(name[:100], self._tools)}')
            tool = self._tools[name]
            result = await maybe_await(tool.func(**tool.bind(call["arguments"], state)))
        except (InfraError, UsageError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            counts["tool_errors"] += 1
            return f"Error: {error if isinstance(error, BadCall) else failure_of(error)}"
        try:
            return result if isinstance(result, str) else dumps(result).decode()
        except TypeError:
            return str(result)


class _ToolUse(Conversation):
    def __init__(self, env: ToolEnv, task: Task) -> None:
        super().__init__(env, task)
        self.state[_COUNTS] = {"total_tool_calls": 0.0, "tool_errors": 0.0}

    @needs_no_loop
    async def score(self, transcript: Transcript) -> Score:
        return await super().score(transcript) + Score(0.0, self.state[_COUNTS])
