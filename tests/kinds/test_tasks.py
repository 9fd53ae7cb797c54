import itertools

import pytest
from support import play

import envyard as ey

ROWS = [{"question": f"q{i}", "answer": i} for i in range(3)]
RUBRIC = ey.Rubric([lambda reply, answer: reply == str(answer)])


def ids(env, split="eval", count=3):
    return [env.task(split, index).id for index in range(count)]


def hub_dataset():
    return pytest.importorskip("datasets").Dataset.from_list(ROWS)


@pytest.mark.parametrize(
    "make", [lambda: iter(ROWS), hub_dataset, lambda: hub_dataset().to_iterable_dataset()]
)
def test_any_kind_of_dataset_gives_the_same_tasks(make):
    env = ey.SingleTurnEnv(make(), RUBRIC)
    assert ids(env) == ids(env, "train") == ids(ey.SingleTurnEnv(ROWS, RUBRIC))
    assert play(env, "oracle").summary.avg_reward == 1


def test_a_dataset_may_wait_until_its_split_is_needed():
    env = ey.SingleTurnEnv(lambda: pytest.fail("loaded"), RUBRIC, eval_dataset=lambda: iter(ROWS))
    assert play(env, "oracle").summary.scored == 3


def test_an_endless_iterator_is_an_endless_split():
    env = ey.SingleTurnEnv(({"question": "q", "answer": i} for i in itertools.count()), RUBRIC)
    assert [r.answer for r in play(env, "oracle", num_examples=3).rollouts] == [0, 1, 2]
    with pytest.raises(ey.UsageError, match="endless"):
        play(env, "oracle", num_examples=-1)


def test_an_id_names_the_problem_and_not_its_styling_or_place():
    styled = [{**row, "prompt": f"Solve: {row['question']}"} for row in reversed(ROWS)]
    env = ey.SingleTurnEnv(styled, RUBRIC, system_prompt="Be brief.")
    assert ids(env)[::-1] == ids(ey.SingleTurnEnv(ROWS, RUBRIC))
    assert [m["content"] for m in env.task("eval", 0).prompt] == ["Be brief.", "Solve: q2"]


def test_repeats_get_a_suffix_whatever_the_order_of_asking():
    env = ey.SingleTurnEnv([ROWS[0]] * 3, RUBRIC)
    last = env.task("eval", 2).id
    first = env.task("eval", 0).id
    assert ids(env) == [first, f"{first}-2", last]
    assert last == f"{first}-3"


def test_generated_tasks_depend_on_split_index_and_difficulty_alone():
    def generate(rng, difficulty):
        return {"question": str(rng.random()), "answer": difficulty}

    one, other = (ey.SingleTurnEnv(generate=generate, rubric=RUBRIC) for _ in range(2))
    assert (one.size("train"), one.size("eval")) == (None, None)
    assert one.task("train", 10**9, 4) == other.task("train", 10**9, 4)
    assert (one.task("train", 0, 4).answer, one.task("train", 0, 4).tags) == (4, {"difficulty": "4"})
    assert not set(ids(one, "train", 50)) & set(ids(one, "eval", 50))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "x"}, r'row 1: no "question" or "prompt" \(found: problem\)'),
        ("text", "row 1: a row must be a dict"),
        ({"question": "q", "info": object()}, "row 1: .* not plain data"),
        ({"prompt": [{"content": "q"}]}, 'row 1: A message is a dict with "role"'),
    ],
)
def test_a_bad_row_is_named_before_the_model_is_asked(row, message):
    with pytest.raises(ey.UsageError, match=message):
        play(ey.SingleTurnEnv([ROWS[0], row], RUBRIC), lambda _: pytest.fail("asked"))


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(ey.UsageError, match='Did you mean "system_prompt"'):
        ey.SingleTurnEnv(ROWS, RUBRIC, sytem_prompt="x")
