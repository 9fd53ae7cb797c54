import gzip
import json
from pathlib import Path

import pytest
from support import play

import envyard as ey

BODY = "def double(n):\n    return 2 * n\n"
HUMANEVAL = {
    "prompt": 'def double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * n\n",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(3) == 6\n",
}
PROGRAM = "print(2 * int(input()))"
ROWS = {
    "humaneval": HUMANEVAL,
    "plus": HUMANEVAL | {"test": "", "base_input": [[2]], "plus_input": [[3.5]], "atol": 0},
    "mbpp": {
        "text": "Double.",
        "code": BODY,
        "test_list": ["assert double(2) == 4", "assert double(3) == 6"],
    },
    "apps": {
        "question": "Double.",
        "solutions": json.dumps([PROGRAM]),
        "input_output": json.dumps({"inputs": ["2\n", ["3"]], "outputs": ["4\n", ["6"]]}),
    },
    "apps by calls": {
        "question": "Double.",
        "solutions": json.dumps([BODY]),
        "input_output": json.dumps({"fn_name": "double", "inputs": [[2], [3]], "outputs": [[4], 6]}),
    },
    "codecontests": {
        "description": "Double.",
        "public_tests": {"input": ["2"], "output": ["4"]},
        "private_tests": {"input": ["3"], "output": ["6"]},
        "solutions": {"language": [2, 3], "solution": ["int main() {}", PROGRAM]},
    },
}
SQUARE = "```python\ndef double(n): return n * n\nif __name__ == '__main__': print(double(int(input())))\n```"


def rollout(row, model, **arguments):
    Path("tasks.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    [played] = play("code-tasks", model, env_args={"path": "tasks.jsonl.gz", **arguments}).rollouts
    return played


@pytest.mark.parametrize("layout", ROWS)
def test_the_reference_passes_and_the_visible_test_alone_does_not(layout):
    assert rollout(ROWS[layout], "oracle").reward == 1
    half = rollout(ROWS[layout], lambda _: SQUARE, reward="share", attempts=3)
    assert (half.reward, half.metrics["correct"], len(half.turns)) == (0.5, 0, 1)
    assert "6" not in half.prompt[-1]["content"]


def test_the_model_hears_of_the_visible_test_and_tries_again():
    played = rollout(
        HUMANEVAL, lambda messages: BODY if len(messages) > 2 else "def double(n): pass", attempts=2
    )
    told = played.completion[1]["content"]
    assert played.reward == 1 and "candidate(2) == 4" in told and "candidate(3)" not in told


def test_a_parquet_file_is_read_and_a_row_without_tests_is_left_out():
    import pyarrow.parquet

    rows = [ROWS["apps"] | {"input_output": ""}, ROWS["apps"]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "tasks.parquet")
    with pytest.warns(UserWarning, match="1 rows have no tests"):
        assert ey.load("code-tasks", path="tasks.parquet").size("eval") == 1


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (gzip.compress(b'{"question": "?", "answer": "!"}'), "row 1: it has no tests"),
        (b"\x1f\x8b\x08", "not a whole gzip"),
    ],
)
def test_a_file_of_something_else_is_refused(content, said):
    Path("tasks.json.gz").write_bytes(content)
    with pytest.raises(ey.UsageError, match=said):
        ey.load("code-tasks", path="tasks.json.gz")
