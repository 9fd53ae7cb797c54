"""Runs rows through verl's own dataset, default worker, reward manager and replay buffer.

Ray is never started, so a dict stands in for TransferQueue's actors.
"""

import asyncio
import json
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import ray
import transfer_queue as tq
import verl
from hydra import compose, initialize_config_dir
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.trainer.ppo.reward import load_reward_manager
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput


def never(*args, **kwargs):
    raise AssertionError("Ray must not start.")


ray.init = ray._private.worker.init = never

overrides, steps = json.loads(sys.argv[1])
with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
    config = compose("ppo_trainer", overrides)
assert config.trainer.use_v1, "verl's default worker is another one now"

tags, stored = defaultdict(lambda: defaultdict(dict)), {}


def put(key, partition_id, tag):
    tags[partition_id][key].update(tag)


async def async_put(**arguments):
    put(**arguments)


async def async_batch_put(keys, fields, tags, partition_id):
    for index, key in enumerate(keys):
        stored[key] = fields[index]
        put(key, partition_id, tags[index])


tq.init = tq.kv_clear = lambda *args, **kwargs: None
tq.kv_put, tq.async_kv_put, tq.async_kv_batch_put = put, async_put, async_batch_put
tq.kv_list = lambda partition_id=None: {name: tags[name] for name in tags if partition_id in (None, name)}


class Scripted:
    """Stands in for the inference servers."""

    replies, prompts = [], []

    async def generate(self, request_id, *, prompt_ids, sampling_params, **kwargs):
        self.prompts.append(prompt_ids)
        ids = worker.tokenizer.encode(self.replies.pop(0) + "<|im_end|>")[: sampling_params.get("max_tokens")]
        steps = {"min_global_steps": len(self.prompts), "max_global_steps": len(self.prompts)}
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), extra_fields=steps)


def described(key):
    fields, tag = stored[key], tags["train"].get(key) or tags["val"][key]
    trained = fields["response_mask"].bool()
    return {
        "reward_score": fields["rm_scores"].sum().item(),
        "acc": fields["extra_fields"]["reward_extra_info"]["acc"],
        "trained": worker.tokenizer.decode(fields["responses"][trained]),
        "logprobs": fields["rollout_log_probs"][trained].unique().tolist(),
        "ids": fields["input_ids"].tolist(),
        "prompts": Scripted.prompts,
        "steps": [tag["min_global_steps"], tag["max_global_steps"]],
    }


async def step(partition, episodes):
    """What the trainer gets for one batch: its trajectories, or the error that stops it."""
    tags.clear()
    for uid, (row, replies, changes) in enumerate(episodes):
        Scripted.replies, Scripted.prompts = replies, []
        batch = tensordict_utils.get_tensordict(collate_fn([{**rows[row], **changes, "uid": str(uid)}]))
        tensordict_utils.assign_non_tensor_data(batch, "global_steps", 1)
        if partition == "val":
            tensordict_utils.assign_non_tensor_data(batch, "validate", True)
        put(str(uid), partition, {"is_prompt": True, "status": "pending", "global_steps": 1})
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)
    try:
        sampled, _ = ReplayBuffer("sync", {}, None, "drop", {}).sample(1, partition, len(episodes))
    except Exception as error:
        return {"stopped": str(error)}
    return [*map(described, sampled.keys)]


async def older_step(row, replies):
    """With `trainer.use_v1=False`, where there is no queue."""
    Scripted.replies = replies
    batch = verl.DataProto.from_single_dict(collate_fn([rows[row]]))
    try:
        made = await AgentLoopWorker(config, Scripted()).generate_sequences(batch)
    except Exception as error:
        return {"stopped": str(error)}
    return made.batch["rm_scores"].sum().item()


async def main():
    older = [await older_step(0, ["SECRET0"]), await older_step(0, ["raise"] * 3)]
    ray.is_initialized = ray.get_actor = lambda *args, **kwargs: True
    manager = load_reward_manager(config, worker.tokenizer)
    remote = SimpleNamespace(compute_score=SimpleNamespace(remote=manager.run_single))
    worker.reward_loop_worker_handles = [remote]
    return {"older": older} | {name: await step(*arguments) for name, arguments in steps.items()}


worker = AgentLoopWorkerTQ.__ray_actor_class__(config, Scripted())
rows = RLHFDataset(config.data.train_files, worker.tokenizer, config.data)
print(json.dumps(asyncio.run(main())))
