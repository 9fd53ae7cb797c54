"""Every demo task's grader, in the form that the engine calls. It is copied into the root."""

import json
from typing import Any

ANSWER, CHANGE, NO_DAMAGE = "The answer is right.", "Change {} was made.", "Nothing else was changed."


def evaluate(test: Any, private_data: Any, models: Any, ground_truth_answer: Any, **_: Any) -> None:
    with test(ANSWER):
        test.answer(json.loads(models.end.supervisor.Task.first().answer), ground_truth_answer)

    # A row as its model, its id (None if it is new) and its changed fields (None if it is gone).
    found: list[tuple[str, int | None, dict[str, Any] | None]] = []
    for model in models.changed_model_names():
        added, updated, removed = models.changed_records(model)
        if model not in private_data.side_effects:
            found += [(model, None, row.dict()) for row in added]
        found += [(model, row.id, None) for row in removed]
        for row in updated:
            names = set(models.changed_field_names(model, row.id)) - {"updated_at"}
            found.append((model, row.id, {name: getattr(row, name) for name in names}))

    for number, wanted in enumerate(private_data.changes, 1):
        with test(CHANGE.format(number)):
            found.remove(next(change for change in found if _is(change, *wanted)))

    with test(NO_DAMAGE):
        test.case(found, "==", [])


def _is(change: Any, model: str, row_id: int | None, fields: dict[str, Any]) -> bool:
    if change[:2] != (model, row_id) or change[2] is None:
        return False
    seen = {name: str(value) for name, value in change[2].items() if row_id or name in fields}
    return seen == {name: str(value) for name, value in fields.items()}
