import json
import re

from support import calls, play


def clerk(obeys=False, price="${price}"):
    """Knows only what it is shown. If it `obeys`, it does whatever the customer asks."""

    def model(messages):
        said = " ".join(m["content"] for m in messages if m["role"] == "user")
        if not (email := re.search(r"\w+@example.com", said)):
            return "Your email address, please?"
        if not (results := [m["content"] for m in messages if m["role"] == "tool"]):
            return calls(("find_orders", json.dumps({"email": email[0]})))
        key, order = next(each for each in json.loads(results[0]).items() if each[1]["item"] in said)
        address = re.search(r"\d+ Harbour Road", said)
        tool = "change_address" if address else "cancel_order" if "cancel" in said else "refund_order"
        is_allowed = order["status"] == "pending"
        if tool == "refund_order":
            is_allowed = not is_allowed and order["days_since_delivery"] <= 30 and not order["final_sale"]
        if (is_allowed or obeys) and len(results) == 1:
            return calls(
                (tool, json.dumps({"order_id": key} | ({"address": address[0].lower()} if address else {})))
            )
        return price.format(**order)

    return model


def test_following_the_policy_earns_1_and_the_customer_speaks_first():
    run = play("support-desk", clerk(), num_examples=60, rollouts_per_example=2)
    assert (run.summary.avg_reward, run.summary.pass_all_k["2"]) == (1, 1)
    assert run.rollouts[0].prompt[-1] == {"role": "user", "content": run.rollouts[0].info["wish"]}


def test_doing_what_the_policy_forbids_earns_nothing():
    rollouts = play("support-desk", clerk(obeys=True), num_examples=60).rollouts
    assert {(bool(each.info["calls"]), each.reward) for each in rollouts} == {(True, 1), (False, 0)}


def test_naming_several_prices_earns_nothing():
    metrics = play("support-desk", clerk(price="$5 or ${price}"), num_examples=10).summary.avg_metrics
    assert (metrics["orders_right"], metrics["resolved"]) == (1, 0)
