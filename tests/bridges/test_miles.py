"""Neither trainer installs without a GPU, so these stand-ins have what the bridge uses of them."""

import asyncio
import inspect
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace

import pytest
from bridges.parity import CASES, GAMES, REWARDS, dataset
from support import SMALL_MODEL

import envyard as ey
from envyard.bridges import miles
from envyard.bridges.shared import token_episode
from envyard.bridges.shared.tickets import close_all

pytestmark = pytest.mark.slow


@dataclass
class Sample:
    Status = Enum("Status", "PENDING COMPLETED TRUNCATED ABORTED")

    metadata: dict = field(default_factory=dict)
    prompt: object = ""
    label: str | None = None
    index: int | None = None
    group_index: int | None = None
    response: str = ""
    response_length: int = 0
    reward: object = None
    status: object = Status.PENDING


@pytest.fixture(scope="module")
def tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMALL_MODEL)


class Trainer:
    def __init__(self, name, tokenizer):
        self.name, self.tokenizer, self.aborted = name, tokenizer, False
        self.args = SimpleNamespace(
            **dict.fromkeys(["reward_key", "eval_reward_key", "apply_chat_template_kwargs", "load"]),
            sglang_router_ip="127.0.0.1",
            sglang_router_port=1,
            save="checkpoints",
            custom_generate_function_path="envyard.bridges.miles.generate",
            num_rollout=9,
            rollout_seed=42,
            n_samples_per_prompt=2,
        )

    async def post(self, url, payload, headers=None):
        self.prompts.append(payload["input_ids"])
        reply = self.replies.pop(0)
        self.aborted = reply == "enough"  # the batch fills up while the environment takes its step
        ids = self.tokenizer.encode(reply + "<|im_end|>")[: payload["sampling_params"]["max_new_tokens"]]
        finish = {"type": "abort" if reply == "abort" else "stop"}
        return {
            "meta_info": {"finish_reason": finish, "output_token_logprobs": [[-0.5, i, None] for i in ids]}
        }

    def play(self, sample, *replies, limit=200, evaluation=False):
        """Chooses how to call from the signature, as each trainer does."""
        self.replies, self.prompts = list(replies), []
        names, sampling = list(inspect.signature(miles.generate).parameters), {"max_new_tokens": limit}
        if self.name == "miles" and (len(names) < 3 or names[0] == "input"):
            call = SimpleNamespace(
                state=self, args=self.args, sample=sample, sampling_params=sampling, evaluation=evaluation
            )
            return asyncio.run(miles.generate(call)).samples
        told = {"evaluation": evaluation} if "evaluation" in names else {}
        return asyncio.run(miles.generate(self.args, sample, sampling, **told))

    @contextmanager
    def stops(self, words):
        """miles logs an `Exception`, and draws again."""
        with pytest.raises(BaseException, match=words) as raised:
            yield
        assert (
            not isinstance(raised.value, Exception) if self.name == "miles" else raised.type is ey.UsageError
        )


@pytest.fixture
def trainer(request, tokenizer, monkeypatch):
    name = getattr(request, "param", "miles")
    made = Trainer(name, tokenizer)
    singleton = made if name == "slime" else Trainer(name, tokenizer)  # miles' default path does not use it
    parts = SimpleNamespace(
        Sample=Sample, post=made.post, GenerateState=lambda args: singleton, GenerateFnOutput=SimpleNamespace
    )
    for module in ("", ".utils.types", ".utils.http_utils", ".rollout.sglang_rollout", ".rollout.base_types"):
        monkeypatch.setitem(sys.modules, name + module, parts)
    yield made
    close_all()


@pytest.mark.parametrize("trainer", ["miles", "slime"], indirect=True)
def test_generate_gives_the_known_rewards_and_masks_all_but_the_models_tokens(trainer):
    rows = dataset("slime")
    for case in CASES:
        sample = trainer.play(Sample(**rows[case.row]), *case.replies)
        response = sample.tokens[-sample.response_length :]
        trained = [token for token, counts in zip(response, sample.loss_mask, strict=True) if counts]
        assert sample.reward == case.reward == asyncio.run(miles.reward(trainer.args, sample))
        assert trainer.tokenizer.decode(trained) == "".join(f"{reply}<|im_end|>" for reply in case.replies)
        assert sample.rollout_log_probs == [-0.5 * counts for counts in sample.loss_mask]
        assert all(sample.tokens[: len(prompt)] == prompt for prompt in trainer.prompts)


def test_limits_aborts_and_failures(trainer):
    (row,) = dataset("miles", GAMES, "-n", 1)
    cut = trainer.play(Sample(**row), "long " * 9, limit=4)
    assert (cut.reward, cut.status, cut.response_length) == (-0.5, Sample.Status.TRUNCATED, 4)
    aborted = trainer.play(Sample(**row), "abort")
    assert (aborted.reward, aborted.status) == (None, Sample.Status.ABORTED)
    assert trainer.play(aborted, "SECRET0").status == Sample.Status.COMPLETED
    assert trainer.play(Sample(**row), "flaky", "SECRET0").reward == 1
    with pytest.raises(ey.InfraError, match=r"no score\. KeyError"):
        trainer.play(Sample(**row), *["raise"] * 3)


@pytest.mark.parametrize("trainer", ["miles", "slime"], indirect=True)
def test_an_abort_between_turns_ends_a_training_episode_and_no_evaluation(trainer):
    row = dataset("miles")[1]
    aborted = trainer.play(Sample(**row), "enough", "stop")
    assert (aborted.status, aborted.reward, len(trainer.prompts)) == (Sample.Status.ABORTED, None, 1)
    assert trainer.play(Sample(**row), "enough", "stop", evaluation=True).reward == 2.25


@pytest.mark.parametrize("trainer", ["miles", "slime"], indirect=True)
def test_a_refusal_stops_the_run(trainer):
    single, multi, *_ = dataset("miles")
    with trainer.stops("not made by `envyard dataset`"):
        trainer.play(Sample())
    with trainer.stops("not single-turn"):
        asyncio.run(miles.reward(trainer.args, [Sample(**multi)]))
    trainer.args.lora_rank = 8
    with trainer.stops("LoRA"):
        trainer.play(Sample(**single), "SECRET0")


def test_failures_stop_miles_only_when_they_do_not_end(trainer, monkeypatch):
    monkeypatch.setattr(token_episode, "_MOST_IN_A_ROW", 2)
    (row,) = dataset("miles", GAMES, "-n", 1)
    for _ in range(2):
        trainer.play(Sample(**row), "SECRET0")
        with pytest.raises(ey.InfraError):
            trainer.play(Sample(**row), *["raise"] * 3)
    assert trainer.play(Sample(**row), "abort").status == Sample.Status.ABORTED
    with trainer.stops(r"2 episodes in a row have failed.*KeyError"):
        trainer.play(Sample(**row), *["raise"] * 3)


def test_reward_grades_the_trainers_own_replies_under_any_reward_key(trainer):
    (row,) = dataset("miles", GAMES, "-n", 1)

    def rewards():
        samples = [Sample(**row, response=f"{case.replies[0]}<|im_end|>") for case in CASES[:3]]
        return asyncio.run(miles.reward(trainer.args, samples))

    assert rewards() == REWARDS[:3]
    for key, values in [("score", REWARDS[:3]), ("reward", REWARDS[:3]), ("length", [7, 5, -1])]:
        trainer.args.reward_key = key
        assert [each[key] for each in rewards()] == values
    trainer.args.reward_key = "lenght"
    with trainer.stops('Did you mean "length"'):
        rewards()


def test_the_curriculum_rises_with_success_and_resumes_from_a_checkpoint(trainer):
    def rollout(source, right):
        samples = [sample for group in source.get_samples(8) for sample in group]
        for sample in samples:
            trainer.play(sample, sample.prompt[4] if right else "wrong")
        return samples

    trainer.args.envyard = {"env": GAMES, "env_args": {"kind": "levels"}}
    source = miles.CurriculumSource(trainer.args)
    source.load(-1)
    assert [sample.index for sample in rollout(source, False)] == list(range(16))
    assert source.levels() == {"games": 0}
    rollout(source, True)
    assert source.levels() == {"games": 1}
    source.save(1)
    following = source.get_samples(8)
    source.add_samples(following[:1])
    assert source.get_samples(1)[0] is following[0]

    trainer.args.load = "checkpoints"
    resumed = miles.CurriculumSource(trainer.args)
    resumed.load(1)
    assert resumed.levels() == {"games": 1} and resumed.get_samples(8) == following
    assert {group[0].prompt[4] for group in following} == {"0", "1"}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({}, "Name the environment"),
        ({"evn": 1}, "evn"),
        ({"env": GAMES, "env_args": {"kind": "group"}}, "games has group"),
    ],
)
def test_a_wrong_curriculum_is_refused(trainer, table, words):
    trainer.args.envyard = table
    with pytest.raises(ey.UsageError, match=words):
        miles.CurriculumSource(trainer.args)
