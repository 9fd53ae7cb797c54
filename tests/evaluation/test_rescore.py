from pathlib import Path

import pytest
from support import cli, in_turn, play, refusal, saved, strict_json, write_module

import envyard as ey

MODULE = """
class Chat(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        return f"{self.greeting * (state['answer'] == '1')} {random.random()}"

def load_environment(pay=1, turns=1, greeting="hi", label="1", system=None, deterministic=True):
    rows = [{"question": "a", "answer": "0"}, {"question": "b", "answer": label}]
    funcs = [lambda reply, answer: pay * (reply == answer)]
    rubric = ey.Rubric([*funcs, lambda replies: [len(replies) / 100] * len(replies)])
    Chat.greeting, options = greeting, {"system_prompt": system, "deterministic": deterministic}
    return ey.SingleTurnEnv(rows, rubric, **options) if turns == 1 else Chat(rows, rubric, turns, **options)
"""


def rescored(args, **before):
    play(write_module(MODULE), in_turn("0"), env_args=before, save=True, output_dir="run")
    original = {path: path.read_bytes() for path in Path("run").iterdir()}
    done = cli("rescore", "run", "-a", args, "-o", "again", "--json")
    assert original == {path: path.read_bytes() for path in Path("run").iterdir()}
    return done.returncode, [
        (c["example_id"], c["after"], c["diverged"]) for c in strict_json(done.stdout)["changes"]
    ]


@pytest.mark.parametrize("turns", [1, 3])
def test_new_arguments_change_the_rewards_and_the_others_are_kept(turns):
    assert rescored('{"pay": 5}', turns=turns) == (0, [(0, 5.01, None)])
    assert [row["completion"] for row in saved("again")] == [row["completion"] for row in saved()]
    assert strict_json(Path("again/metadata.json").read_text())["env_args"] == {"turns": turns, "pay": 5}


def test_a_corrected_answer_counts_and_the_runs_still_pair():
    assert rescored('{"label": "0"}') == (0, [(1, 1.01, None)])
    assert strict_json(cli("compare", "run", "again", "--json").stdout)["diff"] == 0.5


def test_an_episode_whose_observations_changed_is_flagged_and_not_scored():
    flag = "The observation before turn 2 is not the recorded one."
    assert rescored('{"greeting": "yo"}', turns=3) == (1, [(1, None, flag)])
    assert saved("again")[1]["completion"] == saved()[1]["completion"]


@pytest.mark.parametrize("turns", [2, 4])
def test_an_episode_that_now_ends_elsewhere_is_flagged(turns):
    code, changes = rescored(f'{{"turns": {turns}}}', turns=3)
    assert (code, [(after, bool(why)) for _, after, why in changes]) == (1, [(None, True)] * 2)


def test_a_restyled_prompt_is_flagged_but_its_one_reply_still_scored():
    code, changes = rescored('{"system": "Be brief."}')
    assert (code, [(after, "prompt" in why) for _, after, why in changes]) == (
        0,
        [(1.01, True), (0.01, True)],
    )


def test_no_model_is_asked_and_errors_stay_errors(endpoint):
    def script(body):
        return refusal(500, "") if len(endpoint.bodies) == 1 else "0"

    endpoint.play(
        write_module(MODULE), script, retries=0, rollouts_per_example=2, save=True, output_dir="run"
    )
    done = cli("rescore", "run", "-o", "again")
    assert (done.returncode, "Rewards changed: 0." in done.stdout, len(endpoint.bodies)) == (1, True, 4)
    assert [row["reward"] for row in saved("again")] == [row["reward"] for row in saved()]
    assert ey.evaluate(resume="again").summary.scored == 4


def test_what_is_not_deterministic_is_never_replayed():
    play(
        write_module(MODULE),
        in_turn("0"),
        env_args={"turns": 2, "deterministic": False},
        save=True,
        output_dir="run",
    )
    done = cli("rescore", "run", "-o", "again")
    assert (done.returncode, "never replayed" in done.stderr, Path("again").exists()) == (2, True, False)
