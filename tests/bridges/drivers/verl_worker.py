"""Runs rows through verl's own dataset, agent-loop worker and reward manager. Ray is never started."""

import asyncio
import json
import sys
from pathlib import Path

import ray
import verl
from hydra import compose, initialize_config_dir
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.trainer.ppo.reward import load_reward_manager
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput


def never(*args, **kwargs):
    raise AssertionError("Ray must not start.")


ray.init = ray._private.worker.init = never

overrides, episodes = json.loads(sys.argv[1])
with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
    config = compose("ppo_trainer", overrides)


class Scripted:
    """Stands in for the inference servers."""

    replies, prompts = [], []

    async def generate(self, request_id, *, prompt_ids, sampling_params, **kwargs):
        self.prompts.append(prompt_ids)
        ids = worker.tokenizer.encode(self.replies.pop(0) + "<|im_end|>")[: sampling_params.get("max_tokens")]
        steps = {"min_global_steps": len(self.prompts), "max_global_steps": len(self.prompts)}
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), extra_fields=steps)


async def play(row, replies, agent):
    Scripted.replies, Scripted.prompts = replies, []
    batch = verl.DataProto.from_single_dict(collate_fn([{**rows[row], "agent_name": agent}]))
    try:
        made = await worker.generate_sequences(batch)
        if "rm_scores" not in made.batch:
            return await load_reward_manager(config, worker.tokenizer).run_single(made)
    except Exception as error:
        return {"raised": str(error)}
    tensors, fields = made.batch[0], made.non_tensor_batch
    trained = tensors["response_mask"].bool()
    return {
        "reward_score": tensors["rm_scores"].sum().item(),
        "acc": fields["acc"].item(),
        "trained": worker.tokenizer.decode(tensors["responses"][trained]),
        "logprobs": tensors["rollout_log_probs"][trained].unique().tolist(),
        "ids": tensors["input_ids"][tensors["attention_mask"].bool()].tolist(),
        "prompts": Scripted.prompts,
        "steps": [fields["min_global_steps"][0], fields["max_global_steps"][0]],
    }


async def main():
    return [await play(*episode) for episode in episodes]


worker = AgentLoopWorker(config, Scripted())
rows = RLHFDataset(config.data.train_files, worker.tokenizer, config.data)
print(json.dumps(asyncio.run(main())))
