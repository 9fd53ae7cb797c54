"""Writing the demo's root with the installed engine. It holds AppWorld's API docs: do not publish it."""

import json
import os
import shutil
import textwrap
from pathlib import Path
from typing import Any

from appworld.apps.api_lib import set_local_date_and_time
from appworld.collections.api_docs import ApiDocCollection
from appworld.collections.models import ModelCollection
from appworld.common.constants import DB_VERSION

from appworld_tasks import roots
from appworld_tasks.demo import evaluation, tasks

_PROFILE = {**tasks.SUPERVISOR, "birthday": "2000-01-01", "sex": "female"}


def build(root: Path) -> None:
    os.chdir(root)  # relative paths cannot have "memory" in them, which the engine takes for a database
    os.environ["APPWORLD_ROOT"] = "."
    Path("data/datasets").mkdir(parents=True)
    set_local_date_and_time(tasks.NOW)
    models = ModelCollection.load(":memory:demo", load_apps=roots.APPS, create_db=True)
    _write_api_docs(models)
    _fill_apps(models)
    models.save("data/base_dbs", format="full")
    for split, scenarios in tasks.SPLITS.items():
        ids = []
        for scenario, difficulty in scenarios.items():
            for number, task in enumerate(scenario(), 1):
                ids.append(f"demo-{scenario.__name__.replace('_', '-')}_{number}")
                _write_task(Path("data/tasks", ids[-1]), task, difficulty)
        Path(f"data/datasets/{split}.txt").write_text("\n".join(ids) + "\n")
    Path(roots.DEMO_MARK).write_text("envyard's demo tasks, format 1. They are not AppWorld's.\n")


def _write_api_docs(models: Any) -> None:
    """The engine reads them from files, and the api_docs app from its database."""
    for app, docs in ApiDocCollection.build(tuple(app for app in roots.APPS if app != "admin")).items():
        marked = {name: doc | {"canary_string": ""} for name, doc in docs.items()}
        _write_json(Path(f"data/api_docs/standard/{app}.json"), marked)
        for doc in docs.values():
            fields = {"app_name_" if name == "app_name" else name: value for name, value in doc.items()}
            _add(models.api_docs.ApiDoc, **fields)


def _fill_apps(models: Any) -> None:
    phone, notes, venmo = models.phone, models.simple_note, models.venmo
    _add(models.admin.MainUser, **_PROFILE)
    for person in tasks.PEOPLE:
        name = {key: person[key] for key in ("first_name", "last_name")}
        own = person is tasks.SUPERVISOR
        secrets = {app: word if own else f"not-{word}" for app, word in tasks.PASSWORDS.items()}
        online = {**name, "email": person["email"], "verified": True}
        _add(phone.User, **name, phone_number=person["phone_number"], password=secrets["phone"])
        _add(notes.User, **online, password=secrets["simple_note"])
        _add(venmo.User, **online, password=secrets["venmo"], venmo_balance=500)
        if not own:
            _add(phone.Contact, user_id=1, **person, relationships=[tasks.RELATIONSHIPS[name["first_name"]]])
    for title, content, tags in tasks.NOTES:
        _add(notes.Note, user_id=1, title=title, content=content, tags=tags, pinned=False)
    for time, label in tasks.ALARMS:
        _add(phone.Alarm, user_id=1, time=time, label=label, enabled=True, repeat_days=[], vibration=True)
    ids, usual = tasks.USER_ID, {"description": "Shared costs", "private": False}
    for sender, receiver, dollars, month, day in tasks.PAYMENTS:
        when = dict.fromkeys(("created_at", "updated_at"), tasks.NOW.replace(month=month, day=day))
        _add(
            venmo.Transaction,
            sender_id=ids[sender],
            receiver_id=ids[receiver],
            amount=dollars,
            **when,
            **usual,
        )
    for sender, dollars in tasks.REQUESTS:
        _add(venmo.PaymentRequest, sender_id=ids[sender], receiver_id=1, amount=dollars, **usual)


def _write_task(folder: Path, task: tasks.Task, difficulty: int) -> None:
    models = ModelCollection.load(f":memory:{folder.name}", "data/base_dbs", load_apps=roots.APPS)
    _add(models.supervisor.Supervisor, **_PROFILE)
    _add(models.supervisor.Task, supervisor_id=1, instruction=task.instruction)
    for app, password in tasks.PASSWORDS.items():
        _add(models.supervisor.AccountPassword, supervisor_id=1, account_name=app, password=password)
    models.save(str(folder / "dbs"), format="changes")
    told = {
        "instruction": task.instruction,
        "supervisor": tasks.SUPERVISOR,
        "datetime": tasks.NOW.isoformat(),
    }
    _write_json(folder / "specs.json", told | {"db_version": DB_VERSION})

    asked = [evaluation.ANSWER, *(evaluation.CHANGE.format(n + 1) for n in range(len(task.changes)))]
    labels = dict.fromkeys(asked, "no_op_fail") | {evaluation.NO_DAMAGE: "no_op_pass"}
    # The engine wants these, and uses none.
    unused = dict.fromkeys(("num_apps", "num_apis", "num_solution_code_lines"), 0)
    truth = {
        "answer": task.answer,
        "metadata": {"mode": "minimal", "difficulty": difficulty, **unused},
        "private_data": {"changes": task.changes, "side_effects": task.side_effects},
        "public_data": {},
        "test_data": [{"requirement": text, "label": label} for text, label in labels.items()],
    }
    for name, value in truth.items():
        _write_json(folder / f"ground_truth/{name}.json", value)
    shutil.copyfile(evaluation.__file__, folder / "ground_truth/evaluation.py")
    body = textwrap.indent(textwrap.dedent(task.solution), "    ")
    (folder / "ground_truth/compiled_solution.py").write_text(tasks.HELPERS + body)


def _add(model: Any, /, **fields: Any) -> None:
    model.create(**fields).save()


def _write_json(file: Path, value: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))
