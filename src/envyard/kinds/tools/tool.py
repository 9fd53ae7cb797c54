"""What may stand in a list of tools, and how a model's call is checked and made."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from envyard.kinds.tools.schemas import faults, flaws
from envyard.kinds.tools.signatures import Signature
from envyard.util.calling import maybe_await, name_of, needs_no_loop
from envyard.util.errors import InfraError, UsageError
from envyard.util.images import as_parts
from envyard.util.messages import BadCall, read_arguments
from envyard.util.plain import dumps, oversized, plain


class Tool:
    """A tool with a ready schema. `definition` has `name`, `description` and `parameters`.

    `call`, sync or async, takes the arguments by name, once they have been checked against `parameters`.
    If it has a parameter `state` that the schema lacks, it gets the episode's state. To get both that and
    an argument of the same name, write `call(state, /, **arguments)`.
    """

    _checks_arguments = True

    def __init__(self, definition: Mapping[str, Any], call: Callable[..., Any]) -> None:
        own = dict(definition.get("function", definition)) if isinstance(definition, Mapping) else {}
        schema = own.pop("input_schema", None) or own.pop("inputSchema", None) or own.get("parameters")
        schema = schema or {"type": "object", "properties": {}}
        if not (
            own.get("name")
            and isinstance(own["name"], str)
            and isinstance(schema, Mapping)
            and callable(call)
        ):
            raise UsageError(
                'ey.Tool takes a definition with "name", "description" and "parameters", then a function. '
                f"It was given {definition!r:.100} and {call!r:.100}."
            )
        own.pop("type", None)
        self.name: str = own["name"]
        self.call = call
        self.definition = {"type": "function", "function": plain(own | {"parameters": schema})}
        self._schema = dict(schema)
        if self._checks_arguments and (flaw := next(flaws(self._schema, self._schema), None)):
            raise UsageError(f"The schema of the tool {self.name} cannot be checked against: {flaw}.")
        self._parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):  # a built-in function may have no signature
            self._parameters = inspect.signature(call).parameters
        self._takes_state = self._wants_state()

    def _wants_state(self) -> bool:
        state = self._parameters.get("state")
        if state is None or "state" not in self._schema.get("properties", ()):
            return state is not None
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        if takes_any and state.kind is not state.POSITIONAL_ONLY:
            raise UsageError(
                f'The tool {self.name} has an argument "state", so its function\'s `state` could mean that '
                "or the episode's. Write (state, /, **arguments) to get both, or (**arguments)."
            )
        return takes_any

    def _read(self, given: dict[str, Any]) -> dict[str, Any]:
        required = self._schema.get("required") or ()
        optional = (self._schema.get("properties") or {}).keys() - set(required)
        # Models often send null for what they leave out.
        unwanted = [key for key in optional if given.get(key, 0) is None and self._fault({key: None}, ())]
        given = {key: value for key, value in given.items() if key not in unwanted}
        if fault := self._fault(given, required):
            raise ValueError(fault)
        return given

    def _fault(self, given: dict[str, Any], required: Any) -> str | None:
        if deep := oversized(given):
            return deep
        try:
            return next(faults(given, self._schema | {"required": list(required)}, self._schema), None)
        except Exception as error:
            raise InfraError(f"The arguments for {self.name} could not be checked: {error!r}") from error

    @needs_no_loop
    async def _run(self, arguments: str, state: dict[str, Any]) -> str | list[dict[str, Any]]:
        """The content of the message that answers the model's call."""
        try:
            named = self._read(read_arguments(arguments))
        except ValueError as error:
            raise BadCall(f"bad arguments for {self.name}: {error}.") from None
        ours = {"state": state} if self._takes_state else {}
        first = [
            (ours if name in ours else named).pop(name)
            for name, each in self._parameters.items()
            if each.kind is each.POSITIONAL_ONLY and (name in ours or name in named)
        ]
        result = await maybe_await(self.call(*first, **(named | ours)))
        if isinstance(result, str):
            return result
        try:
            return as_parts(result) or dumps(result).decode()
        except TypeError:
            return str(result)


class FunctionTool(Tool):
    """A function, with the schema that its signature and docstring imply."""

    _checks_arguments = False  # msgspec or pydantic reads them

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise UsageError(
                f"A tool is a function, an ey.Tool or an ey.MCP, but one is {func!r:.100}. "
                "If that is a ready schema, write ey.Tool(schema, function)."
            )
        self._signature = read = Signature(func)
        super().__init__(
            {"name": name_of(func), "description": read.description, "parameters": read.schema}, func
        )

    def _wants_state(self) -> bool:
        return self._signature.takes_state

    def _read(self, given: dict[str, Any]) -> dict[str, Any]:
        return self._signature.read(given)


class MCP:
    """All of an MCP server's tools, with a session for each episode. It needs the extra `mcp`.

    `command` is a program and its arguments, or a function of the episode's state that gives them. The
    program gets `env`, and few other variables. A server at a `url` is spoken to over HTTP, with `headers`.
    """

    def __init__(
        self,
        command: Sequence[Any] | Callable[[dict[str, Any]], Sequence[Any]] | None = None,
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if bool(command) == bool(url) or isinstance(command, str):
            raise UsageError('ey.MCP takes either a list, as in ey.MCP(["program", "argument"]), or url=.')
        self._command, self._url = command or [], url
        self._env, self._headers = dict(env or {}), dict(headers or {})

    def _command_for(self, state: dict[str, Any]) -> list[str]:
        return list(map(str, self._command(state) if callable(self._command) else self._command))
