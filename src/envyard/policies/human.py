"""A person at the terminal plays the model's part."""

import re
import sys

from envyard.core.errors import UsageError
from envyard.core.messages import as_assistant, count_turns
from envyard.core.text import printable, show_message
from envyard.core.threads import in_background
from envyard.core.types import Reply
from envyard.policies.base import Policy, Request

_TOOL_CALL = re.compile(r"/(\S+)\s*(.*)", re.DOTALL)


class HumanPolicy(Policy):
    one_at_a_time = True

    async def act(self, request: Request) -> Reply:
        self.say_once("Type a reply and press Enter. End a line with \\ to go on in the next.")
        roles = [message["role"] for message in request.messages]
        unseen = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        shown = [show_message(message) for message in request.messages[unseen:]]
        if request.tools and not unseen:
            shown.append('Call a tool with /name {"argument": "value"}:')
            for tool in (tool["function"] for tool in request.tools):
                names = ", ".join(tool["parameters"].get("properties", ()))
                shown.append(printable(f"  /{tool['name']} ({names}) {tool['description']}"))
        prefill = request.prefill or ""
        print("", *shown, f"> {printable(prefill)}", sep="\n", end="", file=sys.stderr, flush=True)
        text = prefill + await in_background(_read_reply)
        if request.tools and (call := _TOOL_CALL.fullmatch(text)):
            said = {"tool_calls": [{"name": call[1], "arguments": call[2] or "{}"}]}
            return Reply(as_assistant(said, count_turns(request.messages)))
        return Reply(as_assistant(text))


def _read_reply() -> str:
    lines = []
    while line := sys.stdin.readline():
        line = line.rstrip("\r\n")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)
    raise UsageError("The input ended before the episode did.")
