import asyncio
import json
import os
import signal
import socket
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from bridges.parity import CASES, GAMES, as_message, drive, kind, light_venv, served, write_mix
from support import cli, lines_in, wait_until

import envyard as ey

TOKEN = "a-token-for-tests-0123"


@asynccontextmanager
async def connected(server, **options):
    async with aiohttp.ClientSession() as http, http.ws_connect(f"{server.url}/ws", **options) as line:
        yield line


async def say(line, type, **data):
    await line.send_json({"type": type, "data": data})
    return (await line.receive_json(timeout=60))["data"]


async def fetch(server, path, method="GET", **options):
    async with aiohttp.request(method, server.url + path, **options) as response:
        return response.status, await response.json(content_type=None)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def run(scenario, *flags):
    with served(GAMES, *flags) as server:
        asyncio.run(scenario(server))


def talk(scenario, *flags):
    async def on_one_line(server):
        async with connected(server) as line:
            await scenario(line)

    run(on_one_line, *flags)


@pytest.mark.slow
def test_the_stock_client_plays_for_the_known_rewards_and_validate_passes():
    episodes = [(case.row, [*map(as_message, case.replies)]) for case in CASES]
    with served(write_mix(), env={**os.environ, "ENVYARD_TOKEN": TOKEN}) as server:
        told = drive(light_venv(), "openenv_client.py", server.url, TOKEN, episodes)
    assert told["code"] == 0 and json.loads(told["report"])["passed"], told["report"]
    for case, played in zip(CASES, told["played"], strict=True):
        steps = played["results"][1:]
        assert [(s["reward"], s["done"]) for s in steps] == [(0, False)] * (len(steps) - 1) + [
            (case.reward, True)
        ]
        assert played["state"]["step_count"] == len(case.replies)
    opening, called, _ = (result["observation"] for result in told["played"][6]["results"])
    assert opening["messages"] == [{"role": "user", "content": "Question 0"}]
    assert opening["tools"][0]["function"]["name"] == "add"
    assert called["messages"][0]["content"] == "5"
    assert "SECRET" not in json.dumps(told)  # which answers, info, notes and parting words all hold


def test_a_helper_model_speaks_in_a_served_episode(endpoint):
    async def scenario(server):
        async with connected(server) as line:
            opening = await say(line, "reset", index=0)
            answered = await say(line, "step", content="Which order?")
        said = [each["observation"]["messages"][-1]["content"] for each in (opening, answered)]
        assert said == ["heard 2", "heard 4"]

    endpoint.script = lambda body: f"heard {len(body['messages'])}"
    roles = {"user": {"model": "u", "base_url": endpoint.url}}
    with served("support-desk", "--roles", json.dumps(roles)) as server:
        asyncio.run(scenario(server))


def test_a_task_is_chosen_by_index_id_seed_or_turn():
    async def scenario(line):
        async def question(**choice):
            return (await say(line, "reset", **choice))["observation"]["messages"][0]["content"][-1]

        assert await question(task_id=ey.load(GAMES).task("train", 2).id) == "2"
        assert await question(split="eval", index=0) == "3"
        assert await question(seed=5) == "1"
        assert [await question() for _ in range(5)] == ["0", "1", "2", "3", "0"]
        only_in_train = ey.load(GAMES).task("train", 0).id
        assert "No task of eval" in (await say(line, "reset", split="eval", task_id=only_in_train))["message"]

    talk(scenario)


def test_an_endless_split_gives_any_task_by_index_or_id_at_any_level():
    async def scenario(line):
        far = ey.load(GAMES, kind="levels").task("train", 10**9, 4)
        by_id = await say(line, "reset", task_id=far.id, difficulty=4)
        assert by_id["observation"]["messages"] == far.prompt
        assert await say(line, "reset", index=10**9, difficulty=4) == by_id
        assert "No task" in (await say(line, "reset", split="train", task_id="nothing-7"))["message"]

    talk(scenario, *kind("levels"))


def test_bad_input_is_named_and_the_episode_goes_on():
    async def scenario(line):
        assert "Call reset" in (await say(line, "step", content="a"))["message"]
        await say(line, "reset", index=0)
        for type, data, words in [
            ("reset", {"split": "trian"}, 'Did you mean "train"'),
            ("reset", {"index": 4}, "4 tasks"),
            ("reset", {"index": -1}, "index"),
            ("reset", {"indx": 1}, "indx"),
            ("reset", {"index": 0, "task_id": "x"}, "not both"),
            ("reset", {"difficulty": 1}, "no levels"),
            ("step", {"message": "a"}, '"content"'),
            ("step", {"content": 5}, "content"),
            ("step", {"content": [5]}, "OpenAI message"),
            ("step", {"tool_calls": [{"function": "f"}]}, "OpenAI message"),
            ("step", {"stop": "max_turns"}, "never spoke"),
            ("dance", {}, "reset, step, state or close"),
        ]:
            assert words in (await say(line, type, **data))["message"]
        deep = '{"type": "step", "data": {"tool_calls": [{"arguments": %s}]}}'
        for text, code in [
            ("{", "INVALID_JSON"),
            ("[]", "UNKNOWN_TYPE"),
            (deep % ("[" * 10**6 + "]" * 10**6), "INVALID_JSON"),
        ]:
            await line.send_str(text)
            assert (await line.receive_json())["data"]["code"] == code
        heard = await say(line, "step", content="\ud800")
        assert heard["observation"]["messages"][0]["content"] == "You said \ufffd."
        last = await say(line, "step", stop="context_overflow")
        assert (last["reward"], last["metadata"]["stop_condition"]) == (1.125, "context_overflow")
        assert "has ended" in (await say(line, "step", content="a"))["message"]

    talk(scenario, *kind("multi"))


def test_a_failure_is_an_error_whose_text_stays_on_the_server():
    async def scenario(server):
        async with connected(server) as line:
            await say(line, "reset", index=0)
            error = await say(line, "step", content="raise")
            assert error["code"] == "EXECUTION_ERROR" and "SECRET" not in error["message"]
            assert any("SECRET0" in said for said in server.stderr)
            await say(line, "reset", index=0)
            assert (await say(line, "step", content="cut", finish_reason="length"))["reward"] == -0.5

    run(scenario)


def test_sessions_and_messages_are_bounded_and_a_dropped_session_is_freed():
    async def scenario(server):
        async with connected(server) as first:
            await say(first, "reset")
            async with connected(server) as second:
                assert (await say(second, "reset"))["code"] == "CAPACITY_REACHED"
            await first.send_json({"type": "step", "data": {"content": "a" * 2000}})
            assert (await first.receive()).data == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
        await until(lambda: lines_in("closed") == 1)
        async with connected(server) as third:
            await say(third, "reset")
            await third.send_json({"type": "step", "data": {"content": "slow"}})
            third.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        await until(lambda: lines_in("closed") == 2)
        assert await fetch(server, "/health") == (200, {"status": "healthy", "sessions": 0})

    run(scenario, *kind("multi"), "--max-sessions", 1, "--max-message-bytes", 1000)


def test_an_idle_session_is_reaped_but_not_one_that_waits_for_a_step():
    async def scenario(line):
        await say(line, "reset")
        await line.send_json({"type": "step", "data": {"content": "slow"}})
        await line.ping()
        assert (await line.receive()).type is aiohttp.WSMsgType.PONG  # before the step's result
        assert (await line.receive_json())["type"] == "observation"
        assert "idle for 1.5 s" in (await line.receive_json())["data"]["message"]
        await until(lambda: lines_in("closed") == 1)

    async def without_autoping(server):
        async with connected(server, autoping=False) as line:
            await scenario(line)

    run(without_autoping, *kind("multi"), "--idle-timeout", 1.5)


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_lets_episodes_end_and_starts_no_more(finishes):
    async def scenario(server):
        async with connected(server) as playing, connected(server) as resting:
            await say(playing, "reset")
            await say(resting, "state")
            server.send_signal(signal.SIGTERM)
            assert "shutting down" in (await resting.receive_json())["data"]["message"]
            if finishes:
                assert (await fetch(server, "/health"))[0] == 503
                async with connected(server) as late:
                    assert "shutting down" in (await say(late, "reset"))["message"]
                assert "shutting down" in (await say(playing, "reset"))["message"]
                assert (await say(playing, "step", content="stop"))["reward"] == 1.125
            assert "shutting down" in (await playing.receive_json())["data"]["message"]
        assert server.wait(60) == 0 and lines_in("closed") == 1

    run(scenario, *kind("multi"), "--drain-timeout", 500 if finishes else 0.2)


def test_sessions_at_once_keep_their_own_episodes():
    async def scenario(server):
        everyone = asyncio.Barrier(200)

        async def play(http, number):
            async with http.ws_connect(f"{server.url}/ws") as line:
                await say(line, "reset")
                await everyone.wait()
                heard = await say(line, "step", content=str(number))
                assert heard["observation"]["messages"][0]["content"] == f"You said {number}."
                assert (await say(line, "step", content="stop"))["reward"] == 2.25

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(play(http, number) for number in range(200)))

    run(scenario, *kind("multi"))


def test_with_a_token_tasks_need_it_and_without_one_web_pages_are_refused():
    async def with_token(server):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            for method, path in [("GET", "/ws"), ("POST", "/games/task"), ("POST", "/games/num_tasks")]:
                assert (await fetch(server, path, method, headers=headers))[0] == 401
        right = {"json": {"split": "eval"}, "headers": {"Authorization": f"Bearer {TOKEN}"}}
        assert await fetch(server, "/games/num_tasks", "POST", **right) == (200, {"num_tasks": 2})
        assert "SECRET" not in str(await fetch(server, "/games/task", "POST", **right))

    async def without(server):
        assert server.url.startswith("http://127.0.0.1:")
        assert (await fetch(server, "/ws", headers={"Origin": "https://site.example"}))[0] == 403
        taken = cli("serve", GAMES, "--port", server.url.rpartition(":")[2])
        assert taken.returncode == 2 and "Cannot listen" in taken.stderr

    with served(GAMES, env={**os.environ, "ENVYARD_TOKEN": TOKEN}) as server:
        asyncio.run(with_token(server))
    run(without)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--host", "0.0.0.0"), "ENVYARD_TOKEN"),
        (kind("group"), "games has group rewards"),
        (("--max-sessions", 0), "--max-sessions"),
        (("--port", 70000), "--port"),
    ],
)
def test_what_cannot_be_served_is_refused(flags, words):
    done = cli("serve", GAMES, *flags)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


def test_a_connection_that_never_finishes_its_request_is_closed():
    with served(GAMES, "--idle-timeout", 0.5) as server:
        for start in (
            b"",
            b"GET /health HTT",
            b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
        ):
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 30) as line:
                line.sendall(start)
                with suppress(ConnectionResetError):
                    assert line.recv(1) == b""


def test_negative_usage_is_refused():
    async def scenario(line):
        await say(line, "reset")
        assert "usage" in (await say(line, "step", content="0", usage={"output_tokens": -5}))["message"]

    talk(scenario)
