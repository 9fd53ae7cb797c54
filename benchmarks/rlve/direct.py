"""rlve-gym's own verdicts, with nothing of envyard's between. Runs in the module's venv."""

import json
import sys
from unittest.mock import MagicMock


def main() -> None:
    sys.modules["torch"] = MagicMock()  # it is only seeded
    from Gym.environments import identifier2environment

    sys.stdout, verdicts = sys.stderr, []
    for info, replies in json.load(sys.stdin):
        problem = identifier2environment[info["environment"]]()
        assert problem.generator(info["seed"], info["parameters"], timeout_second=120)
        verdicts.append([problem.prompt_generator(), [problem.verifier(reply) for reply in replies]])
    print(json.dumps(verdicts), file=sys.__stdout__)


if __name__ == "__main__":
    main()
