"""Plays episodes with OpenEnv's stock client, and then runs its `validate` command."""

import json
import sys

sys.modules["gradio"] = None  # optional, and slow to import

from openenv.cli.__main__ import app  # noqa: E402
from openenv.core import GenericEnvClient  # noqa: E402
from typer.testing import CliRunner  # noqa: E402

url, token, episodes = json.loads(sys.argv[1])
played = []
with GenericEnvClient(base_url=url, headers={"Authorization": f"Bearer {token}"}).sync() as client:
    for index, actions in episodes:
        results = [client.reset(split="train", index=index), *map(client.step, actions)]
        played.append({"results": [vars(result) for result in results], "state": client.state()})
validated = CliRunner().invoke(app, ["validate", "--url", url, "--json"])
print(json.dumps({"played": played, "code": validated.exit_code, "report": validated.output}))
