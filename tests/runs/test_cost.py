import json
from pathlib import Path

import pytest
from support import DOUBLING, cli, delta, doubling, events, saved, write_module

import envyard as ey

USAGE = {
    "prompt_tokens": 1_000_000,
    "completion_tokens": 100_000,
    "prompt_tokens_details": {"cached_tokens": 400_000},
}


def charging(**more):
    return lambda _: events(delta("stop", content="0") | {"usage": USAGE | more})


@pytest.mark.parametrize(
    ("price", "reported", "cost"),
    [
        ("3,15,0.5", 9, 3.5),
        ([3, 15], None, 4.5),
        ("$3, $15", None, 4.5),
        (None, 9, 9),
        (None, 0, 0),
        (None, None, None),
    ],
)
def test_the_cost_is_from_the_price_or_else_the_providers(endpoint, price, reported, cost):
    run = endpoint.play(doubling(2), charging(cost=reported), price=price)
    assert run.summary.cost == (cost and pytest.approx(2 * cost))


@pytest.mark.parametrize("price", ["3", "3,15,1,2", "3;15", "-1,2", "nan,1", 3, [True, 1]])
def test_what_is_no_price_is_refused(price):
    with pytest.raises(ey.UsageError, match="IN,OUT"):
        ey.evaluate(doubling(), "oracle", price=price)


def test_dollars_and_pass_all_k_are_shown_in_the_progress_the_summary_and_the_report(endpoint):
    endpoint.script = charging()
    done = cli("eval", write_module(DOUBLING), *endpoint.flags, "-r", 2, "--price", "3,15,0.5", "-o", "run")
    cli("report", "run", "-o", "report.html")
    assert "cost $28.00" in done.stderr
    for text in (done.stdout, Path("report.html").read_text()):
        assert "$28.00" in text and "3,200,000 cached" in text and "pass^2" in text


def test_a_finished_run_takes_a_price_and_stores_nothing_unused(endpoint):
    cli("eval", write_module(DOUBLING), *endpoint.flags, "-o", "run")
    about = json.loads(Path("run/metadata.json").read_text())
    assert not about.keys() & {"api", "price"} and about["summary"]["cost"] is None
    assert saved()[0]["token_usage"] == {"input_tokens": 7, "output_tokens": 3}
    assert ey.evaluate(resume="run", price="1e6,0").summary.cost == 28 and len(endpoint.bodies) == 4


def test_an_experiments_price_is_no_axis(endpoint):
    Path("e.toml").write_text(f'env = "{write_module(DOUBLING)}"\nprice = [1e6, 0]\n')
    assert [
        run["cost"] for run in json.loads(cli("run", "e.toml", *endpoint.flags, "--json").stdout)["runs"]
    ] == [28]
