import pytest
from support import play

import envyard as ey


def guessing(secret, *guesses):
    with ey.Game(ey.load("wordle"), ey.Task("t", [{"role": "user", "content": "go"}], secret)) as game:
        game.reset()
        steps = [game.step(f"<guess>{guess}</guess>") for guess in guesses]
        return steps[-1], game.score()


@pytest.mark.parametrize(
    ("secret", "guess", "marks"),
    [
        ("abide", "speed", "X X Y X Y"),
        ("erase", "speed", "Y X Y Y X"),
        ("crane", "eerie", "X X Y X G"),
        ("hello", "LLAMA", "Y Y X X X"),
        ("label", "lolly", "G X Y X X"),
    ],
)
def test_repeated_letters_are_marked_once_each(secret, guess, marks):
    assert guessing(secret, guess)[0].messages[0]["content"].splitlines()[1] == marks


def test_a_win_earns_1_and_no_loss_comes_close():
    step, score = guessing("crane", "no", "crank", "crane")
    assert (step.terminated, score.reward, score.metrics["guesses"]) == (True, 1, 3)
    step, score = guessing("crane", *["crank"] * 6)
    assert (step.terminated, score.reward) == (True, 0.4)
    assert guessing("crane", "crane or crank")[1].reward == 0


def test_the_oracle_wins_every_word_from_feedback_and_the_splits_share_none():
    env = ey.load("wordle")
    runs = [play(env, "oracle", split=split) for split in ("train", "eval")]
    assert [run.summary.avg_reward for run in runs] == [1, 1]
    assert runs[0].summary.avg_metrics["guesses"] > 2.5
    assert not {r.answer for r in runs[0].rollouts} & {r.answer for r in runs[1].rollouts}


def test_the_proxy_has_the_same_problems_in_another_style():
    ours, theirs = (ey.load(name).task("eval", 3) for name in ("vb-wordle-proxy", "wordle"))
    assert ours.id == theirs.id
    assert ["<think>" in task.prompt[0]["content"] for task in (ours, theirs)] == [False, True]
