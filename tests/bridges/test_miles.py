"""Neither trainer installs without a GPU, so these stand-ins have what the bridge uses of them."""

import asyncio
import sys
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace

import pytest
from bridges.parity import CASES, GAMES, REWARDS, dataset
from support import SMALL_MODEL

import envyard as ey
from envyard.bridges import miles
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
    def __init__(self, tokenizer):
        self.tokenizer, self.aborted = tokenizer, False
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
        ids = self.tokenizer.encode(reply + "<|im_end|>")[: payload["sampling_params"]["max_new_tokens"]]
        finish = {"type": "abort" if reply == "abort" else "stop"}
        return {
            "meta_info": {"finish_reason": finish, "output_token_logprobs": [[-0.5, i, None] for i in ids]}
        }

    def play(self, sample, *replies, limit=200):
        self.replies, self.prompts = list(replies), []
        return asyncio.run(miles.generate(self.args, sample, {"max_new_tokens": limit}))


@pytest.fixture
def trainer(request, tokenizer, monkeypatch):
    name, made = getattr(request, "param", "miles"), Trainer(tokenizer)
    parts = SimpleNamespace(Sample=Sample, post=made.post, GenerateState=lambda args: made)
    for module in ("", ".utils.types", ".utils.http_utils", ".rollout.sglang_rollout"):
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
    trainer.args.lora_rank = 8
    with pytest.raises(ey.UsageError, match="LoRA"):
        trainer.play(Sample(**row), "SECRET0")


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
    with pytest.raises(ey.UsageError, match='Did you mean "length"'):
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
