"""A module's requirements come from where its author meant, and it runs under a Verifiers of its own day."""

import json
import subprocess
from pathlib import Path

import pytest
from bridges.vf_tools import in_full
from modules.test_verifiers_in import MODULES, student
from support import DOUBLING, calls, cli, in_turn, play, refusal, saved, write_module

import envyard as ey
from envyard.modules.find import find
from envyard.modules.requirements import requirements
from envyard.modules.verifiers.releases import releases

V0, V1 = "import verifiers\ndef load_environment(): ...", "import verifiers.v1\n__all__ = ['MyTaskset']"
BUILD = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
HELLO = """
import verifiers as vf
from datasets import Dataset

def load_environment():
    rows = Dataset.from_list([{"question": "Say hello.", "answer": "hello"}])
    return vf.SingleTurnEnv(dataset=rows, rubric=vf.Rubric([lambda completion: 1.0]))
"""


def project(folder, source, needs=(), more="", name=None):
    name = name or Path(folder).name
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{name.replace('-', '_')}.py").write_text(source)
    fields = f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {json.dumps(list(needs))}\n'
    Path(folder, "pyproject.toml").write_text(fields + BUILD + more)
    return folder


def versions(run):
    recorded = json.loads((run.path / "metadata.json").read_text())["version_info"]
    return {name: value for name, value in recorded.items() if name.startswith("verifiers")}


@pytest.mark.parametrize(
    ("source", "declared", "order"),
    [
        (V0, [], "0.3.1 0.1.14 0.1.9.post3 0.1.7.post0"),
        (V0, ["verifiers>=0.1"], "0.3.1 0.1.14 0.1.9.post3 0.1.7.post0"),
        (V0, ["verifiers>=0.1.3"], "0.1.5.post0 0.1.7.post0 0.1.9.post3 0.1.14 0.3.1"),
        (V0, ["verifiers[ta]>=0.1.11.dev0,<0.2"], "0.1.11 0.1.14"),
        (V0, ["verifiers==0.1.6"], "0.1.6"),
        (V0 + "\n@vf.stop\ndef done(): ...", ["verifiers>=0.1.4"], "0.1.8.post2 0.1.9.post3 0.1.14 0.3.1"),
        (V0 + "\ndef is_completed(self, messages): ...", ["verifiers"], "0.1.7.post0"),
        (V0, ["verifiers @ git+file:///nowhere"], "as tied 0.3.1 0.1.14 0.1.9.post3 0.1.7.post0"),
        (V0 + "\ndef env_response(): return [], {}", ["verifiers"], "0.1.7.post0"),
        (V0 + "\ndef env_response(): return []", ["verifiers>=0.1.4,<0.1.10"], "0.1.8.post2 0.1.9.post3"),
        (V0 + "\ncompletion[-1].content", ["verifiers>=0.1.4"], "0.1.11 0.1.14 0.3.1"),
        (V1, ["verifiers"], "0.4.0"),
        (DOUBLING, [], ""),
    ],
)
def test_releases_are_tried_from_the_modules_own_day_on(source, declared, order):
    assert " ".join(releases([find(project("theirs", source, declared))])) == order


@pytest.mark.parametrize(("source", "bound"), [(V1, "==0.3.1"), (V0, ">=0.4")])
def test_bounds_that_no_playable_release_meets_are_refused_in_our_words(source, bound):
    with pytest.raises(ey.UsageError, match=f'asks for verifiers{bound}.*-a \'{{"verifiers"'):
        play(project("theirs", source, [f"verifiers{bound}"]), "oracle")


def test_a_folder_with_another_name_is_found_by_its_projects_name():
    project("environments/some-folder", "from short_name_impl import load_environment", name="short-name")
    write_module(DOUBLING, "environments/some-folder/short_name_impl")
    assert [play(name, "oracle").summary.avg_reward for name in ("some-folder", "short-name")] == [1, 1]


def test_a_folder_that_holds_no_module_is_never_taken_for_a_slug(endpoint):
    Path("a/b").mkdir(parents=True)
    done = cli("install", "a/b", env={"PRIME_API_BASE_URL": endpoint.url, "UV_OFFLINE": "1"})
    assert done.returncode == 2 and "a/b holds no module" in done.stderr


def tied(source):
    """`six` is on the registry too, and has no `TIED` there."""
    project("library", "TIED = True", name="six")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm one"):
        subprocess.run(["git", *command.split()], cwd="library", check=True)
    code = "import envyard as ey\nfrom six import TIED\n" + DOUBLING
    table = f"[tool.uv.sources]\nsix = {source}\n".replace("URL", Path("library").absolute().as_uri())
    return project("user", code, ["envyard", "six"], table + 'envyard = { path = "../nowhere" }')


@pytest.mark.slow
@pytest.mark.parametrize("source", ['{ path = "../library" }', '{ git = "URL" }'])
def test_a_requirement_comes_from_where_its_author_tied_it(source):
    assert requirements(find(tied(source))) == []
    assert play("user", "oracle").summary.avg_reward == 1


@pytest.mark.slow
def test_a_tied_requirement_that_is_gone_is_not_sought_in_the_registry():
    with pytest.raises(ey.UsageError, match=r"could not be installed.*gone"):
        play(tied('{ path = "../gone" }'), "oracle")


@pytest.mark.slow
def test_a_workspace_ties_its_members_requirements_and_no_copy_forgets_that():
    tied("{}")
    project("user", Path("user/user.py").read_text(), ["six"])
    root = '[tool.uv.workspace]\nmembers = ["user"]\n[tool.uv.sources]\nsix = { path = "library" }'
    Path("pyproject.toml").write_text(root)
    assert play("user", "oracle").summary.avg_reward == 1
    assert "only its uv workspace says where" in cli("push", "user", "--private", "--dry-run").stderr


def test_push_refuses_to_publish_the_bare_name_of_a_tied_requirement():
    done = cli("push", tied('{ git = "URL" }'), "--private", "--dry-run", "--no-check")
    assert done.returncode == 2 and "would be sought in the registry" in done.stderr


@pytest.mark.slow
def test_a_release_stands_in_for_a_git_pin_that_cannot_be_had_and_that_is_recorded(caplog):
    gone = Path("gone").absolute().as_uri()
    table = f'[tool.uv.sources]\nverifiers = {{ git = "{gone}", rev = "abc123" }}'
    run = play(project("pinned", HELLO, ["verifiers>=0.1.5"], table), lambda _: "hello", save=True)
    assert versions(run) == {"verifiers": "0.1.5.post0", "verifiers_in_place_of": f"{gone}@abc123"}
    assert run.summary.avg_reward == 1 and "cannot be had" in caplog.text


@pytest.mark.slow
def test_a_git_pin_of_verifiers_that_can_be_had_is_used():
    project("library", '__version__ = "0.1.99"', name="verifiers")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm one"):
        subprocess.run(["git", *command.split()], cwd="library", check=True)
    code = "import envyard as ey, verifiers\nassert verifiers.__version__ == '0.1.99'\n" + DOUBLING
    needs = [f"verifiers @ git+{Path('library').absolute().as_uri()}"]
    assert play(project("pinned", code, needs), "oracle").summary.avg_reward == 1


@pytest.mark.slow
def test_an_early_module_plays_through_the_gateway_with_its_own_sampling_as_defaults(endpoint):
    def script(body):
        if not body.get("tools"):
            return student(body)
        last = body["messages"][-1]
        if last["role"] == "tool":
            return "break" if last["content"] == "4" else last["content"]
        return calls(("double", json.dumps({"number": int(last["content"])})))

    run = endpoint.play(MODULES / "early.py", in_full(script), max_tokens=50, output_dir="run", save=True)
    assert [row["reward"] for row in saved()] == [0.75, 0.5, -0.75, 1, 1, None]
    assert [row["stop_condition"] for row in saved()[1:3]] == ["done", "max_turns"]
    assert saved()[5]["error"]["error"] == "ZeroDivisionError"
    assert {(*body["stop"], body["max_tokens"]) for body in endpoint.bodies} == {("END", 50)}
    assert versions(run) == {"verifiers": "0.1.5.post0"}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.5.post0", "0.1.10"])
def test_an_empty_reply_and_a_full_context_are_scored_under_a_named_release(endpoint, release):
    source = HELLO.replace("SingleTurnEnv(", "ToolEnv(tools=[look], ") + 'def look() -> str:\n    "Look."\n'
    options = {"env_args": {"verifiers": release}, "save": True}
    run = endpoint.play(project("custom", source), lambda _: "", **options)
    assert (run.summary.avg_reward, versions(run)) == (1, {"verifiers": release})
    overflow = refusal(400, "This model's maximum context length is 10 tokens.")
    [full] = endpoint.play("custom", in_turn(calls(("look", "{}")), overflow), **options).rollouts
    assert (full.reward, full.stop_condition) == (1, "context_overflow")


TASKSET = """
import verifiers as vf

async def same(task, state):
    return float(state["completion"][-1]["content"] == task["answer"])

@vf.reward(stage="group", weight=0.5)
async def size(tasks, states):
    return [len(states)] * len(states)

def load_environment():
    rows = [{"prompt": [{"role": "user", "content": "Say hello."}], "answer": "hello"}]
    return vf.Env(taskset=vf.Taskset(source=lambda: rows, rewards=[same, size]))
"""


@pytest.mark.slow
def test_a_module_goes_on_to_the_release_in_which_it_loads_and_is_rescored_there():
    module = project("later", TASKSET, ["verifiers"])
    run = play(module, lambda _: "hello", rollouts_per_example=3, save=True)
    assert ([r.reward for r in run.rollouts], versions(run)) == ([2.5] * 3, {"verifiers": "0.1.14"})
    again = cli("rescore", run.path, "-o", "again")
    assert [row["reward"] for row in saved("again")] == [2.5] * 3 and "Not under" not in again.stderr
