"""The demo's one supervisor, what is in their apps, and six scenarios of three tasks each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

NOW = datetime(2024, 3, 20, 9, 30)


def _person(number: int, name: str) -> dict[str, str]:
    email, phone = f"{name.lower()}.tester@example.com", f"555010000{number}"
    return {"first_name": name, "last_name": "Tester", "email": email, "phone_number": phone}


# A row's id is its place in its list, from 1.
RELATIONSHIPS = {"Alpha": "friend", "Bravo": "coworker", "Charlie": "roommate", "Delta": "friend"}
PEOPLE = [_person(number, name) for number, name in enumerate(["Demo", *RELATIONSHIPS], 1)]
SUPERVISOR = PEOPLE[0]
USER_ID = {person["first_name"]: number for number, person in enumerate(PEOPLE, 1)}
PASSWORDS = {"phone": "demo-phone-1", "simple_note": "demo-notes-2", "venmo": "demo-venmo-3"}

CODES = {"gym locker": "73918", "garage door": "26054", "storage unit": "88417"}
LISTS = {
    "Picnic list": ["[x] blanket", "[ ] lemonade", "[ ] grapes", "[x] napkins"],
    "Hardware list": ["[ ] wood glue", "[x] sandpaper", "[ ] hinges", "[ ] tape"],
    "Baking list": ["[ ] yeast", "[ ] rye flour", "[x] salt", "[ ] honey", "[ ] butter"],
}
NOTES = [
    ("Door codes", "\n".join(f"{place}: {code}" for place, code in CODES.items()), ["home"]),
    ("Door codes (expired)", "gym locker: 10442\ngarage door: 59930\nstorage unit: 31276", ["archive"]),
    *((title, "\n".join(lines), ["shopping"]) for title, lines in LISTS.items()),
    *((f"Trip, day {day}", f"Plans for day {day}.", ["travel"]) for day in range(1, 8)),
    ("Boiler service", "Due in October.", ["home"]),
    ("Travel books to give away", "The old atlases.", ["archive"]),
]
ALARMS = [
    *[("06:15", "Swim"), ("06:45", "Swim bag"), ("07:30", "Wake up"), ("12:00", "Lunch")],
    *[("17:40", "Bins"), ("19:00", "Water plants"), ("22:30", "Lights out")],
]
PAYMENTS = [  # from, to, dollars, month, day
    *[("Demo", "Alpha", 14, 3, 2), ("Demo", "Alpha", 23, 3, 11), ("Demo", "Alpha", 40, 2, 27)],
    *[("Demo", "Bravo", 9, 3, 1), ("Demo", "Bravo", 55, 3, 18), ("Bravo", "Demo", 12, 3, 5)],
    *[("Demo", "Charlie", 310, 2, 1), ("Demo", "Charlie", 325, 3, 1), ("Demo", "Charlie", 18, 3, 9)],
]
REQUESTS = [("Alpha", 8), ("Bravo", 15), ("Charlie", 60), ("Delta", 11), ("Bravo", 4), ("Alpha", 27)]

HELPERS = """\
def solution(apis, requester):
    me = apis.supervisor.show_profile()
    passwords = {row["account_name"]: row["password"] for row in apis.supervisor.show_account_passwords()}

    def log_in(app):
        name = me["phone_number" if app == "phone" else "email"]
        return {"access_token": apis[app].login(username=name, password=passwords[app])["access_token"]}

    def every(api, **named):
        rows, index = [], 0
        while page := api(page_index=index, page_limit=20, **named):
            rows, index = rows + page, index + 1
        return rows

    def note_lines(title):
        notes = log_in("simple_note")
        [found] = [row for row in every(apis.simple_note.search_notes, **notes) if row["title"] == title]
        return apis.simple_note.show_note(note_id=found["note_id"], **notes)["content"].splitlines()
"""


@dataclass
class Task:
    """`changes` are rows that must be made or updated: the model, the id or None, and the fields."""

    instruction: str
    solution: str
    answer: Any = None
    changes: list[tuple[str, int | None, dict[str, Any]]] = field(default_factory=list)
    side_effects: list[str] = field(default_factory=list)  # models that the right calls change, too


def pin_notes() -> Iterator[Task]:
    for tag in ("travel", "home", "shopping"):
        yield Task(
            f'Pin all my Simple Note notes that are tagged "{tag}".',
            f"""
            notes = log_in("simple_note")
            for note in every(apis.simple_note.search_notes, **notes):
                if {tag!r} in note["tags"]:
                    apis.simple_note.update_note(note_id=note["note_id"], pinned=True, **notes)
            apis.supervisor.complete_task()
            """,
            changes=[
                ("simple_note.Note", number, {"pinned": True})
                for number, (_, _, tags) in enumerate(NOTES, 1)
                if tag in tags
            ],
        )


def silence_alarm() -> Iterator[Task]:
    for number in (1, 4, 7):
        label = ALARMS[number - 1][1]
        yield Task(
            f'Turn off my phone alarm that is labelled "{label}", but do not delete it.',
            f"""
            phone = log_in("phone")
            [alarm] = [row for row in every(apis.phone.show_alarms, **phone) if row["label"] == {label!r}]
            apis.phone.update_alarm(alarm_id=alarm["alarm_id"], enabled=False, **phone)
            apis.supervisor.complete_task()
            """,
            changes=[("phone.Alarm", number, {"enabled": False})],
        )


def sum_payments() -> Iterator[Task]:
    for name in ("Alpha", "Bravo", "Charlie"):
        yield Task(
            f"How many dollars have I sent to {name} Tester on Venmo this month?",
            f"""
            since = DateTime.now().start_of("month").strftime("%Y-%m-%d")
            venmo = log_in("venmo")
            sent = every(apis.venmo.show_transactions, direction="sent", min_created_at=since, **venmo)
            total = sum(row["amount"] for row in sent if row["receiver"]["name"] == "{name} Tester")
            apis.supervisor.complete_task(answer=total)
            """,
            answer=sum(dollars for _, to, dollars, month, _ in PAYMENTS if (to, month) == (name, NOW.month)),
        )


def find_code() -> Iterator[Task]:
    for place, code in CODES.items():
        yield Task(
            f"What is the current code of my {place}? I wrote it down in Simple Note.",
            f"""
            codes = dict(line.split(": ") for line in note_lines("Door codes"))
            apis.supervisor.complete_task(answer=codes[{place!r}])
            """,
            answer=code,
        )


def deny_requests() -> Iterator[Task]:
    for kind in ("friend", "coworker", "roommate"):
        yield Task(
            f"Deny every pending Venmo request from anyone who is a {kind} in my phone's contacts.",
            f"""
            contacts, venmo = every(apis.phone.search_contacts, **log_in("phone")), log_in("venmo")
            emails = [row["email"] for row in contacts if {kind!r} in row["relationships"]]
            for row in every(apis.venmo.show_received_payment_requests, status="pending", **venmo):
                if row["sender"]["email"] in emails:
                    apis.venmo.deny_payment_request(payment_request_id=row["payment_request_id"], **venmo)
            apis.supervisor.complete_task()
            """,
            changes=[
                ("venmo.PaymentRequest", number, {"denied_at": str(NOW)})
                for number, (name, _) in enumerate(REQUESTS, 1)
                if RELATIONSHIPS[name] == kind
            ],
            side_effects=["venmo.Notification"],
        )


def text_list() -> Iterator[Task]:
    for (title, lines), name in zip(LISTS.items(), ("Charlie", "Bravo", "Charlie"), strict=True):
        kind, items = RELATIONSHIPS[name], [line[4:] for line in lines if line.startswith("[ ]")]
        yield Task(
            f'Text my {kind} the items of my note "{title}" that are not ticked. Send one message with '
            'nothing but the items, in their order, with ", " between them. How many are there?',
            f"""
            items = [line[4:] for line in note_lines({title!r}) if line.startswith("[ ]")]
            phone = log_in("phone")
            [to] = every(apis.phone.search_contacts, relationship={kind!r}, **phone)
            apis.phone.send_text_message(phone_number=to["phone_number"], message=", ".join(items), **phone)
            apis.supervisor.complete_task(answer=len(items))
            """,
            answer=len(items),
            changes=[
                ("phone.GlobalTextMessage", None, {"receiver_id": USER_ID[name], "message": ", ".join(items)})
            ],
            side_effects=["phone.UserTextMessage"],
        )


# Each split's scenarios, with their difficulties.
SPLITS = {
    "train": {silence_alarm: 1, pin_notes: 2, sum_payments: 2},
    "dev": {find_code: 1, deny_requests: 2, text_list: 3},
}
