"""The layouts in which benchmarks are published."""

import json
import warnings
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support import cli, play

import envyard as ey

Q, BIRDS = "Which one flies?", ["Cod", "Wren", "Eel"]
ASKED = f"{Q}\n\nA. Cod\nB. Wren\nC. Eel"
LAST = {"question": "Which one is long?", "choices": BIRDS}

CHOICES = {
    "a list and a letter": [{"question": Q, "choices": BIRDS, "answer": "B"}],
    "a list and a text": [{"question": Q, "options": BIRDS, "answer": "Wren"}],
    "an index from 0": [{"question": Q, "choices": BIRDS, "answer": 1}, {**LAST, "answer": 0}],
    "an index from 1": [{"question": Q, "choices": BIRDS, "answer": 2}, {**LAST, "answer": 3}],
    "an index in a list": [
        {"query": Q, "choices": BIRDS, "gold": [1]},
        {"query": "?", "choices": BIRDS, "gold": [0]},
    ],
    "an object": [{"question": Q, "options": dict(zip("ABC", BIRDS, strict=True)), "answer_idx": "B"}],
    "labels of its own": [
        {"question": Q, "choices": {"text": BIRDS, "label": ["1", "2", "3"]}, "answerKey": "2"}
    ],
    "nested": [
        {
            "question": {
                "stem": Q,
                "choices": [{"label": a, "text": b} for a, b in zip("ABC", BIRDS, strict=True)],
            },
            "answerKey": "B",
        }
    ],
    "lettered already": [
        {"question": Q, "options": ["(A)Cod", "(B)Wren", "(C)Eel"], "rationale": "Wings.", "correct": "B"}
    ],
    "one text": [{"Problem": Q, "options": "a ) Cod , b ) Wren , c ) Eel", "correct": "b"}],
    "one text with bars": [{"question": Q, "options": "Cod|Wren|Eel", "answer": "(B) Wren"}],
    "a list as text": [{"question": Q, "choices": "['Cod' \"Wren\" 'Eel']", "answer": "B"}],
    "lettered columns": [{"question": Q, "A": "Cod", "B": "Wren", "C": "Eel", "D": None, "answer": "B"}],
    "named columns": [
        {"question": Q, "opa": "Cod", "opb": "Wren", "opc": "Eel", "cop": n, "exp": "Wings."} for n in (2, 3)
    ],
    "an empty answer column": [
        {"passage": None, "question": Q, "options": BIRDS, "label": "B", "answer": None}
    ],
    "a solution beside the key": [{"question": Q, "options": BIRDS, "solution": "Wings.", "label": "B"}],
    "endings": [{"ctx": Q, "endings": BIRDS, "label": n} for n in "10"],
}
OPEN = {
    "a worked solution": ({"question": Q, "answer": "6 * 200 = 1200\n#### 1,200"}, Q, "1200"),
    "a story": (
        {"Question": Q, "Body": "Two animals.", "Equation": "1 + 1", "Answer": 2},
        f"Two animals.\n\n{Q}",
        "2",
    ),
    "an input": (
        {"instruction": "Spell it.", "input": "it", "output": "i t", "text": "i t"},
        "Spell it.\n\nit",
        "i t",
    ),
    "no input": ({"instruction": Q, "input": "", "output": "Wren"}, Q, "Wren"),
    "a passage it has": (
        {"question": f"Two animals. {Q}", "context": "Two animals.", "answer": "x"},
        f"Two animals. {Q}",
        "x",
    ),
    "spans": (
        {"context": "A wren.", "question": Q, "answers": {"text": ["wren"], "answer_start": [2]}},
        f"A wren.\n\n{Q}",
        ["wren"],
    ),
    "aliases": (
        {"question": Q, "answer": {"value": "Wren", "aliases": ["Wren", "Jenny"]}},
        Q,
        ["Wren", "Jenny"],
    ),
    "accepted texts": ({"input": Q, "ideal": ["Wren", "Jenny"]}, Q, ["Wren", "Jenny"]),
    "twice": ({"problem": Q, "question": Q, "answer": "Wren"}, Q, "Wren"),
    "terms, not options": ({"question": "3 + 4?", "a": 3, "b": 4, "answer": 7}, "3 + 4?", "7"),
    "settings, not options": ({"question": Q, "options": {"seed": 1}, "answer": "Wren"}, Q, "Wren"),
    "options that it lists": ({"question": ASKED, "choices": BIRDS, "answer": "Wren"}, ASKED, "Wren"),
    "only the labels": ({"question": ASKED, "choices": ["A", "B", "C"], "answer": "B"}, ASKED, "B"),
    "several keys": ({"question": Q, "options": BIRDS, "label": ["A", "C"]}, ASKED, "A, C"),
}


def write(rows, name="t.jsonl"):
    if name.endswith(".parquet"):
        parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        Path(name).write_text(
            rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        )
    return name


def read(rows, name="t.jsonl", **options):
    return list(ey.read_tasks(write(rows, name), **options))


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize("layout", CHOICES)
def test_options_are_lettered_once_and_the_key_is_a_letter(layout, name):
    assert read(CHOICES[layout], name)[0] == {"question": ASKED, "answer": "B"}


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
@pytest.mark.parametrize("layout", OPEN)
def test_the_model_gets_the_whole_task_and_no_more(layout, name):
    row, question, answer = OPEN[layout]
    assert read([row], name) == [{"question": question, "answer": answer}]


@pytest.mark.parametrize(
    "text",
    [
        f"{Q},Cod,Wren,Eel,B\nWhich names a value?,input,question,answer,A\n",
        f"Birds\n\n{Q};Cod;Wren;Eel;B;;\n",
        f"{Q}\tCod\tWren\tEel\t1\nWhich one swims?\tCod\tWren\tEel\t0\n",
        f"Question,Option A,Option B,Option C,Answer\n{Q},Cod,Wren,Eel,Option B\n",
    ],
)
def test_a_table_of_options_with_or_without_a_header(text):
    assert read(text, "t.csv")[0] == {"question": ASKED, "answer": "B"}


def test_two_columns_with_no_header():
    assert read(f"{Q},Wren\n", "t.csv") == [{"question": Q, "answer": "Wren"}]
    with pytest.raises(ey.UsageError, match=r'no "question" column.*"header"'):
        read("Frage,Antwort\nWer,Ich\n", "t.csv")
    assert read("4;2+2\n", "t.csv", header=["answer", "question"]) == [{"question": "2+2", "answer": "4"}]


APART = {
    "columns": lambda q: {
        "Question": q,
        "Correct Answer": "Wren",
        "Incorrect Answer 1": "Cod",
        "Incorrect Answer 2": "Eel",
    },
    "distractors": lambda q: {
        "question": q,
        "distractor1": "Cod",
        "distractor2": "Eel",
        "correct_answer": "Wren",
        "support": "Wings.",
    },
    "one text": lambda q: {"Question": q, "Best Answer": "Wren", "Incorrect Answers": "Cod; Eel"},
    "scores": lambda q: {"input": q, "target_scores": {"Wren": 1, "Cod": 0, "Eel": 0}},
    "labels": lambda q: {
        "question": q,
        "mc1_targets": {"choices": ["Wren", "Cod", "Eel"], "labels": [1, 0, 0]},
    },
}


@pytest.mark.parametrize("layout", APART)
def test_where_the_right_option_is_kept_apart_its_place_gives_nothing_away(layout):
    rows = [APART[layout](f"Which one flies, {n}?") for n in range(30)]
    tasks = read(rows)
    assert {task["answer"] for task in tasks} == {"A", "B", "C"}
    assert all(
        f"{task['answer']}. Wren" in task["question"] and task["question"].count("\n") == 4 for task in tasks
    )
    assert read(rows[::-1], "t.parquet") == tasks[::-1]
    assert read([APART[layout](f" Which one\xa0flies, {n}?") for n in range(30)]) == tasks
    assert (
        "".join(task["answer"] for task in tasks[:12]) == "ACAACBCACBCB"
    )  # the order is part of a task's id


def test_what_a_file_says_once_reaches_each_task():
    file = {"task_prefix": "Be brief.", "examples": [{"input": Q, "target": "Wren"}]}
    assert read([file])[0]["question"] == f"Be brief.\n\n{Q}"


def test_columns_that_only_later_rows_have():
    rows = [
        {"question": "Why?", "answer": "So"},
        {"question": Q, "passage": "P.", "choices": BIRDS, "answer": "B"},
    ]
    assert [task["question"] for task in read(rows)] == ["Why?", f"P.\n\n{ASKED}"]


def test_a_last_box_is_the_answer_unless_it_is_to_be_kept():
    solution = r"First \boxed{1}, then the roots $\boxed{\frac{1}{2}}$ and $\boxed{3}$."
    rows = [{"problem": Q, "solution": solution}, {"problem": Q, "solution": r"\boxed{7}"}]
    assert [task["answer"] for task in read(rows)] == [r"\frac{1}{2}, 3", r"\boxed{7}"]
    assert (
        read(rows, keep_boxed=True)[0]["answer"] == read(rows, answer_format="text")[0]["answer"] == solution
    )


@pytest.mark.parametrize(("answer_format", "letter"), [("index0", "C"), ("index1", "B"), ("text", "A")])
def test_an_ambiguous_key_is_refused_until_the_argument_settles_it(answer_format, letter):
    rows = [{"question": Q, "choices": ["2", "5", "7"], "answer": 2}]
    told = "could be an option's text or an index from 0 or an index from 1.*answer_format"
    with pytest.raises(ey.UsageError, match=told):
        read(rows)
    assert read(rows, answer_format=answer_format)[0]["answer"] == letter


@pytest.mark.parametrize(
    ("rows", "options", "told"),
    [
        (
            [{**LAST, "answer": key} for key in "ABE"],
            {},
            "line 3: \"answer\" is 'E', which names none of the options",
        ),
        ([{**LAST, "answer": key} for key in (0, 1, 3)], {}, "line 3: .* as the other rows do"),
        ([{**LAST, "answer": "Owl"}], {}, "line 1: .*names none"),
        ([{"question": Q, "options": "Cod, Wren", "answer": "B"}], {}, "names none.*template"),
        (
            [{"problem": Q, "question": q, "answer": 1} for q in (Q, "?")],
            {},
            "more than one column could be the question",
        ),
        ([{"input": Q, "target_scores": {"Cod": 0}}], {}, "one above 0"),
        ([{**LAST, "answer": "A"}], {"answer_format": "index"}, 'Did you mean "index'),
        ([{**LAST, "answer": "A"}], {"template": "{questoin}"}, 'Did you mean "question"'),
        ([{**LAST, "answer": "A"}], {"template": "{question} {answer}"}, "which is the answer"),
        ([{**LAST, "answer": "A"}], {"template": r"{question} \boxed{}"}, "Write a brace itself"),
        ([{**LAST, "answer": "A"}], {"tag_column": "topic"}, 'tag_column names "topic"'),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(rows, options, told):
    with pytest.raises(ey.UsageError, match=told):
        read(rows, **options)


def test_a_template_builds_the_question_and_data_is_never_a_template():
    row = {"First One": "{x.__class__}", "meta": {"second": ["a", "b"]}, "label": "yes"}
    asked = read([row], template="{first_one} / {meta.second[1]} {{?}}")
    assert asked == [{"question": "{x.__class__} / b {?}", "answer": "yes"}]
    rows = CHOICES["an index from 0"]
    assert read(rows, template="{question}\n\n{choices}")[0] == {"question": ASKED, "answer": "B"}
    assert read(rows, template="{question}")[0] == {"question": Q, "answer": "Wren"}
    assert read("x,y,gold\n1,2,3\n", "t.csv", template="{x}+{y}")[0]["question"] == "1+2"


def test_it_says_once_which_columns_it_used_and_results_are_broken_down_by_a_tag():
    rows = [{**LAST, "answer": key, "topic": f"t{key}", "why": "."} for key in "AAB"]
    args = json.dumps({"path": write(rows), "tag_column": "topic"})
    done = cli("eval", "qa", "-a", args, "-m", "oracle", "--json")
    told = "question from question; options from choices; answer from answer; tag from topic. Left out: why."
    assert done.stderr.count(told) == 1
    assert {tag: part["scored"] for tag, part in json.loads(done.stdout)["by_tag"]["task"].items()} == {
        "tA": 2,
        "tB": 1,
    }
    assert cli("check", "qa", "-a", args).stderr.count(told) == 1
    with warnings.catch_warnings(action="error"):
        read([{"question": Q, "answer": "Wren"}])


@pytest.mark.slow
def test_qa_pays_the_right_option_by_letter_or_text_and_passes_the_audit_on_each_layout():
    files = [
        *CHOICES.values(),
        *([each(Q)] for each in APART.values()),
        *([row] for row, *_ in OPEN.values()),
    ]
    with open("all.toml", "w") as mix:
        for number, rows in enumerate(files):
            path = write(rows, f"{number}.jsonl")
            mix.write(f'[[env]]\nname = "qa"\nargs = {{ path = "{path}" }}\n')
            if number < len(CHOICES) + len(APART):
                env = ey.load("qa", path=path)
                rewards = [
                    play(env, lambda _, r=reply: r).rollouts[0].reward for reply in ("Answer: Wren", "Cod")
                ]
                assert rewards == [1, 0]
    done = cli("check", "all.toml")
    assert done.returncode == 0, done.stdout + done.stderr
