"""Tools as people write them."""

import enum
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Optional

import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from support import calls, in_turn, play

import envyard as ey
from envyard.kinds.tools.schemas import faults


def env_with(*tools):
    return ey.ToolEnv([{"question": "?", "answer": "SECRET"}], ey.Rubric([lambda: 1]), tools)


def definition(tool):
    function = env_with(tool).tool_defs[0]["function"]
    jsonschema.Draft202012Validator.check_schema(function["parameters"])
    return function


def properties(tool):
    return definition(tool)["parameters"]["properties"]


def results(tool, *arguments):
    turn = calls(*((definition(tool)["name"], json.dumps(each)) for each in arguments))
    [rollout] = play(env_with(tool), in_turn(turn, "done")).rollouts
    return [message["content"] for message in rollout.completion[1:-1]]


GOOGLE = """Find a train.

    It may take a while.

    Args:
        city (str): Where to go, such as
            Paris: the capital.
        count:
            How many (at most).

    Note:
        Never on Sundays.

    Returns:
        A table with the keys:
        city: Not this.
    """
FLAT = """Find a train.

    It may take a while.

    Arguments:
    - city: Where to go, such as
      Paris: the capital.
    - count: How many (at most).

    Note:
        Never on Sundays.
    """
SPHINX = """Find a train.

    It may take a while.

    :param str city: Where to go, such as
        Paris: the capital.
    :param count: How many (at most).
    :type count: int
    :returns: Not this.

    Note:
        Never on Sundays.
    """
NUMPY = """Find a train.

    It may take a while.

    Parameters
    ----------
    city : str
        Where to go, such as
        Paris: the capital.
    count : int, optional
        How many (at most).

    Returns
    -------
    city : str
        Not this.

    Note
    ----
    Never on Sundays.
    """


@pytest.mark.parametrize("doc", [GOOGLE, FLAT, SPHINX, NUMPY], ids=["google", "flat", "sphinx", "numpy"])
def test_a_docstring_reaches_the_model_whole(doc):
    def find(city: str, count: int = 1): ...

    find.__doc__ = doc
    assert (
        definition(find)["description"]
        == "Find a train.\n\nIt may take a while.\n\nNote:\n    Never on Sundays."
    )
    described = [each["description"] for each in properties(find).values()]
    assert described == ["Where to go, such as Paris: the capital.", "How many (at most)."]


def test_a_key_of_the_result_is_no_parameters_description():
    def find(city: str):
        """Find.

        Returns:
            city: Not this.
        """

    assert properties(find) == {"city": {"type": "string"}}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def test_every_choice_has_a_type():
    def pick(n: Literal[1, 2], colour: Colour, unit: Optional[Literal["c", "f"]] = None):  # noqa: UP045
        return f"{n} {colour.name} {unit}"

    found = [(each["type"], each["enum"]) for each in properties(pick).values()]
    assert found == [("integer", [1, 2]), ("string", ["blue", "red"]), ("string", ["c", "f"])]
    good, bad = results(pick, {"n": 1, "colour": "red", "unit": None}, {"n": 3, "colour": "red"})
    assert good == "1 RED None" and bad.startswith("Error: bad arguments for pick")


class Item(BaseModel):
    name: str = Field(description="What it is.")
    count: int = Field(1, gt=0)
    parts: list["Item"] = []


def test_pydantics_models_and_fields_work_and_are_enforced():
    def order(
        items: list[Item],
        most: Annotated[int, Field(le=10)] = 3,
        n: int = Field(5, description="Copies."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return [items[0], most, n, tags]

    own = properties(order)
    assert own["items"]["items"]["properties"]["name"]["description"] == "What it is."
    assert (own["most"]["maximum"], own["n"]["default"], own["n"]["description"]) == (10, 5, "Copies.")
    assert definition(order)["parameters"]["required"] == ["items"]
    items = [{"name": "a", "parts": [{"name": "b"}]}]
    jsonschema.validate({"items": items}, definition(order)["parameters"])
    good, over, nested = results(
        order, {"items": items}, {"items": items, "most": 99}, {"items": [{"name": "a", "count": 0}]}
    )
    assert json.loads(good) == [Item(**items[0]).model_dump(), 3, 5, []]
    assert "less than or equal to 10" in over and "$.most" in over
    assert "0.count" in nested and "http" not in nested


@dataclass
class Point:
    x: int


def test_paths_lists_as_defaults_unions_and_notes():
    def read(
        path: Path,
        /,
        languages: list[str] = ["en"],  # noqa: B006
        where: list[Point] | list[str] | None = None,
        size: Annotated[int, msgspec.Meta(ge=1), "In bytes."] = 1,
    ) -> "Missing":  # noqa: F821
        languages.append("fr")
        return f"{path.suffix} {languages} {where}"

    own = properties(read)
    assert (own["languages"]["default"], own["size"]["description"]) == (["en"], "In bytes.")
    *good, small, neither = results(
        read,
        {"path": "a.txt", "where": ["x"]},
        {"path": "a.txt", "where": [{"x": 1}]},
        {"path": "a", "size": 0},
        {"path": "a", "where": 1},
    )
    assert good == [".txt ['en', 'fr'] ['x']", ".txt ['en', 'fr'] [Point(x=1)]"]
    assert ">= 1" in small and "$.where" in neither


def test_a_state_that_is_text_is_the_models_argument():
    def move(city: str, state: str):
        return f"{city}, {state}"

    def peek(prefix, state: dict):
        return prefix + state["answer"]

    assert results(move, {"city": "Austin", "state": "TX"}) == ["Austin, TX"]
    assert results(partial(peek, prefix="a "), {}) == ["a SECRET"]


def test_what_cannot_be_a_tool_is_refused_by_name():
    def send(to: Exception): ...

    with pytest.raises(ey.UsageError, match=r'send\(\) has a parameter, "to"'):
        env_with(send)
    with pytest.raises(ey.UsageError, match=r"ey\.Tool\(schema, function\)"):
        env_with({"type": "function", "function": {"name": "send"}})
    with pytest.raises(ey.UsageError, match='definition with "name"'):
        ey.Tool({"parameters": {}}, send)


SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 1, "exclusiveMaximum": 3},
        "unit": {"enum": ["c", "f"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 1},
        "either": {"anyOf": [{"type": "boolean"}, {"type": ["number", "null"]}]},
    },
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "pattern": "^c", "minLength": 2}},
}


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_ready_schema_is_shown_as_it_is_and_enforced(wrapped):
    async def call(state, **arguments):
        return [state["answer"], arguments]

    own = {"name": "ready", "description": "Is ready.", "parameters": SCHEMA}
    tool = ey.Tool({"type": "function", "function": own} if wrapped else own, call)
    assert definition(tool) == own
    good, missing, large = results(tool, {"n": 1, "unit": None}, {}, {"n": 3})
    assert json.loads(good) == ["SECRET", {"n": 1}]
    assert "must have the key `n`" in missing and "exclusiveMaximum of 3" in large


VALUES = st.sampled_from([None, True, 0, 1, 2.0, 2.5, 3, "c", "cc", "x", {}])


@given(
    st.fixed_dictionaries(
        {}, optional=dict.fromkeys([*SCHEMA["properties"], "other"], VALUES | st.lists(VALUES, max_size=2))
    )
    | st.builds(lambda key, value: {"n": 1, key: value}, st.sampled_from([*SCHEMA["properties"]]), VALUES)
    | st.builds(lambda tags: {"n": 1, "tags": tags}, st.lists(VALUES, max_size=2))
)
def test_the_check_of_a_schema_agrees_with_jsonschemas(value):
    is_valid = jsonschema.Draft202012Validator(SCHEMA).is_valid(value)
    assert (not list(faults(value, SCHEMA, SCHEMA))) == is_valid


def test_a_ready_schemas_own_state_is_kept_apart_from_the_episodes():
    move = {"name": "move", "parameters": {"type": "object", "properties": {"state": {"type": "string"}}}}
    both = ey.Tool(move, lambda state, /, **arguments: state["answer"] + arguments["state"])
    assert results(both, {"state": "TX"}) == ["SECRETTX"]
    assert results(ey.Tool(move, lambda state: state), {"state": "TX"}) == ["TX"]
    with pytest.raises(ey.UsageError, match=r"\(state, /, \*\*arguments\)"):
        ey.Tool(move, lambda state, **arguments: state)
