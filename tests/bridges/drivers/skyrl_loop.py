"""Makes and steps environments as SkyRL's generator does: by name, from a pool of threads."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.metrics import aggregate_for_environment

from envyard.bridges.skyrl import register


def play(episode):
    row, replies, max_turns = episode
    prompt, name = row.pop("prompt"), row.pop("env_class")
    env = skyrl_gym.make(name, env_config={}, extras={**row, "max_turns": max_turns})
    assert isinstance(env, BaseTextEnv)
    try:
        return {
            "opening": env.init(prompt)[0],
            "steps": [*map(env.step, replies)],
            "metrics": env.get_metrics(),
        }
    except Exception as error:
        return {"raised": str(error), "metrics": {}}
    finally:
        env.close()


register()
register()
with ThreadPoolExecutor(8) as threads:
    played = list(threads.map(play, json.loads(sys.argv[1])[0]))
print(json.dumps([played, aggregate_for_environment("envyard", [each["metrics"] for each in played])]))
