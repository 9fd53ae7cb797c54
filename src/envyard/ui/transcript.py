"""A rollout as a list of labelled texts, which the viewer and the report both show."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import UNSET

from envyard.core.messages import FROM_ENVIRONMENT, is_reply, text_of
from envyard.core.plain import dumps
from envyard.core.reasoning import split_reasoning
from envyard.core.text import printable, shorten
from envyard.core.types import Message, Rollout
from envyard.ui.summary import figure


class Block(NamedTuple):
    kind: str  # a role, or "reasoning", "call", "reward", "fact" or "error"
    label: str
    text: str


def headline(rollout: Rollout) -> str:
    score = f"reward {figure(rollout.reward)}" if rollout.error is None else f"error {rollout.error.error}"
    cut = f", truncated ({rollout.stop_condition})" if rollout.is_truncated else ""
    return printable(f"task {rollout.example_id}, rollout {rollout.rollout_index}: {score}{cut}")


def blocks(rollout: Rollout, limit: int | None = None) -> list[Block]:
    """Texts are cut in the middle to `limit` characters, and hold no control characters."""
    cut = ((kind, label, shorten(text, limit)) for kind, label, text in parts(rollout))
    return [Block(kind, printable(label), printable(text)) for kind, label, text in cut]


def parts(rollout: Rollout) -> Iterator[Block]:
    for message in rollout.prompt:
        yield from _of_message(message)
    turns = iter(enumerate(rollout.turns, 1))
    for message in rollout.completion:
        number, turn = next(turns, (0, None)) if is_reply(message) else (0, None)
        if turn and turn.context:
            yield Block(
                "fact", f"step {number} was shown, in place of the history", _of_context(turn.context)
            )
        if turn and turn.tools is not UNSET:
            yield Block(
                "fact", f"tools from step {number}", ", ".join(t["name"] for t in turn.tools) or "none"
            )
        yield from _of_message(message)
        if turn and (turn.reward or len(rollout.turns) > 1 or turn.finish_reason == "length"):
            cut = ", cut off at the token limit" * (turn.finish_reason == "length")
            yield Block("reward", f"step {number}: reward {turn.reward:g}{cut}", "")
    if error := rollout.error:
        yield Block("error", error.error, f"{error.message}\n\n{error.traceback}".strip())
    answer = rollout.answer
    facts = {
        "answer": answer if isinstance(answer, str | None) else dumps(answer).decode(),
        "metrics": ", ".join(f"{name} {value:g}" for name, value in rollout.metrics.items()),
        "tags": ", ".join(f"{name}={value}" for name, value in rollout.tags.items()),
    }
    yield from (Block("fact", name, text) for name, text in [*facts.items(), *rollout.notes.items()] if text)


def _of_context(pieces: list[dict[str, Any]]) -> str:
    def line(piece: dict[str, Any]) -> str:
        if "role" in piece:
            return f"{piece['role']}: {'[as before] ... ' * ('after' in piece)}{text_of(piece)}"
        [(source, (start, stop))] = piece.items()
        which = f"message {stop}" if stop == start + 1 else f"messages {start + 1} to {stop}"
        return f"[{which} of {'the history' if source == 'history' else 'what the last step was shown'}]"

    return "\n".join(map(line, pieces))


def _of_message(message: Message) -> Iterator[Block]:
    role, text, calls = str(message.get("role")), text_of(message), message.get("tool_calls") or ()
    reasoning = message.get("reasoning_content")
    if role == "assistant" and not reasoning and (split := split_reasoning(text))[1] != text:
        reasoning, text = split[0], split[1].strip()
    if reasoning:
        yield Block("reasoning", "reasoning", str(reasoning))
    if text or not calls:
        yield Block(role, role + ", written by the environment" * (FROM_ENVIRONMENT in message), text)
    for call in calls:
        function = call.get("function", call)
        yield Block("call", f"call {function.get('name')}", str(function.get("arguments")))
