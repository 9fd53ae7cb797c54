import asyncio
import json
import socket
import time
from contextlib import suppress

import pytest
from aiohttp import web
from support import delta, double, doubling, events, play, refusal

import envyard as ey
from envyard.policies import retries, transport


async def reset(request):
    request.transport.abort()
    return web.Response()


async def silence(request):
    await asyncio.sleep(30)


async def cut_body(request):
    response = web.StreamResponse(headers={"Content-Length": "500"})
    await response.prepare(request)
    await response.write(b'{"choices": [{"mess')
    request.transport.close()
    return response


async def keep_alive(request):
    response = web.StreamResponse()
    await response.prepare(request)
    with suppress(ConnectionError):
        while True:
            await response.write(b': busy\n\nevent: ping\ndata: {}\n\ndata: {"choices": [{"delta": {}}]}\n\n')
            await asyncio.sleep(0.05)
    return response


FAULTS = {
    "429": lambda _: refusal(429, "slow down"),
    "503": lambda _: web.Response(status=503, text="<html>busy</html>"),
    "reset": reset,
    "silence": silence,
    "cut body": cut_body,
    "cut stream": lambda _: events(delta(content="0"), done=False),
    "half a body": lambda _: web.Response(text='{"choices": [{"mess'),
    "no choices": lambda _: web.json_response({"id": "x"}),
    "empty choices": lambda _: web.json_response({"choices": []}),
    "empty stream": lambda _: events(),
    "error in a 200": lambda _: web.json_response({"error": {"message": "upstream", "code": 502}}),
    "error in a stream": lambda _: events(delta(content="0"), {"error": {"message": "lost"}}),
    **{
        reason: lambda _, reason=reason: events(delta(reason, content="0"))
        for reason in ("abort", "aborted", "insufficient_system_resource", "network_error", "never_heard_of")
    },
    "no finish": lambda _: events(delta(content="0")),
    "no finish in JSON": lambda _: {"content": "0", "finish_reason": None},
    "a finish and no message": lambda _: web.json_response({"choices": [{"finish_reason": "stop"}]}),
    "error event": lambda _: web.Response(
        text=f"data: {json.dumps(delta(content='0'))}\n\nevent: error\ndata: x\n\n"
    ),
    "a full shared cache": lambda _: refusal(500, "Context size has been exceeded.", type="server_error"),
    "5xx about the context": lambda _: refusal(
        503, "The maximum context length is 100 tokens, and all are busy"
    ),
    "too many in flight": lambda _: refusal(
        402, "This would exceed your credits given your current in-flight requests. Retry after they settle."
    ),
    "a broken reply about the context": lambda _: web.Response(text='{"choices": "prompt is too long'),
    "keep-alives": keep_alive,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_aloud_and_a_lasting_one_is_an_error(endpoint, fault, caplog):
    def script(body):
        asked = body["messages"][0]["content"]
        fails = asked == "2" or (asked == "1" and endpoint.bodies.count(body) == 1)
        return FAULTS[fault](endpoint.requests[-1]) if fails else double(body)

    run = endpoint.play(doubling(3), script, retries=1, timeout=1)
    assert [r.reward for r in run.rollouts] == [1, 1, None]
    assert run.rollouts[2].error.message.startswith("Gave up after 2 tries")
    assert (len(endpoint.bodies), run.summary.avg_reward) == (5, 1)
    assert "Retry 1 of 1" in caplog.text


def test_the_timeout_bounds_silence_and_not_a_long_reply(endpoint):
    async def slowly(_):
        response = web.StreamResponse()
        await response.prepare(endpoint.requests[-1])
        for _ in range(15):
            await response.write(b'data: {"choices": [{"delta": {"content": " "}}]}\n\n')
            await asyncio.sleep(0.1)
        await response.write(b'data: {"choices": [{"delta": {"content": "0"}, "finish_reason": "stop"}]}\n\n')
        return response

    assert endpoint.play(doubling(1), slowly, timeout=1, retries=0).summary.avg_reward == 1


def test_retry_after_is_honoured(endpoint):
    asked_at = []

    def script(body):
        asked_at.append(time.monotonic())
        return double(body) if asked_at[1:] else refusal(429, "later", {"Retry-After": "1.5"})

    assert endpoint.play(doubling(1), script).summary.scored == 1
    assert asked_at[1] - asked_at[0] >= 1.5


def test_rate_limits_lower_the_concurrency_and_it_recovers(endpoint):
    in_flight, served, refused = 0, [], []

    async def script(body):
        nonlocal in_flight
        if len(served) < 100 and in_flight >= 4:
            refused.append(body)
            return refusal(429, "too many", {"Retry-After": "0"})
        in_flight += 1
        served.append(in_flight)
        await asyncio.sleep(0.05)
        in_flight -= 1
        return double(body)

    assert endpoint.play(doubling(500), script, concurrency=32).summary.scored == 500
    assert len(refused) < 100
    assert max(served[-100:]) >= 16


@pytest.mark.parametrize(
    ("status", "message", "fields", "told"),
    [
        (401, "Incorrect API key provided", {}, "wants a key. Put it in OPENAI_API_KEY"),
        (404, "The model `scripted` does not exist.", {}, 'does not serve the model "scripted"'),
        (400, "scripted is not a valid model ID", {}, 'does not serve the model "scripted"'),
        (404, "Not Found", {}, "usually ends in /v1"),
        (429, "You exceeded your current quota", {"code": "insufficient_quota"}, "quota .* is spent"),
        (400, "You have reached your specified API usage limits.", {}, "quota .* is spent"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice', {}, "not set up.*enable-auto-tool"),
        (404, "Not Found", {}, "pass --api responses or --api anthropic"),
        (
            404,
            "This model is only supported in v1/responses and not in v1/chat/completions.",
            {},
            "pass --api responses. ",
        ),
        (402, "Pay up", {}, "quota .* is spent"),
        (400, "temperature does not support 0.5", {}, "refused the sampling settings"),
    ],
)
def test_a_hopeless_refusal_stops_the_run_without_retries(endpoint, status, message, fields, told):
    with pytest.raises(ey.UsageError, match=told):
        endpoint.play(
            doubling(100), lambda _: refusal(status, message, **fields), concurrency=4, temperature=0.5
        )
    assert len(endpoint.bodies) <= 4


@pytest.mark.parametrize("timeout", [0.3, None])
def test_an_endpoint_that_accepts_and_never_answers_stops_the_run(timeout, monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_CONTACT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(ey.UsageError, match="never answered"):
        play(doubling(100), "m", base_url=f"http://127.0.0.1:{mute.getsockname()[1]}/v1", timeout=timeout)


def test_a_slow_first_reply_from_a_live_server_is_waited_for(endpoint, monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_CONTACT", 0.5)
    assert endpoint.play(doubling(1), lambda _: asyncio.sleep(1.5, "0")).summary.avg_reward == 1


def test_a_long_outage_stops_the_run(endpoint, monkeypatch):
    monkeypatch.setattr(retries, "_OUTAGE", (8, 0.0))
    with pytest.raises(ey.UsageError, match="8 requests in a row"):
        endpoint.play(doubling(100), lambda _: refusal(500, "down"), retries=0, concurrency=1)


@pytest.mark.parametrize(
    "filtered",
    [
        lambda: refusal(400, "The prompt triggered our content management policy.", code="content_filter"),
        lambda: refusal(403, "Your input was flagged by moderation"),
        lambda: {"content": "0", "finish_reason": "content_filter"},
        lambda: {"content": "0", "finish_reason": "content_filter: PROHIBITED_CONTENT"},
        lambda: {"content": "0", "finish_reason": "sensitive"},
    ],
)
def test_a_content_filter_ends_only_its_rollout(endpoint, filtered):
    run = endpoint.play(doubling(3), lambda body: filtered() if double(body) == "0" else double(body))
    assert [r.reward for r in run.rollouts] == [None, 1, 1]
    assert (run.rollouts[0].error.error, len(endpoint.bodies)) == ("ContentFiltered", 3)


class Chat(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        return "more"


def chat():
    return Chat([{"question": "go"}], ey.Rubric([lambda completion: len(completion)]), max_turns=5)


LIMIT = "This model's maximum context length is 100 tokens. However, "
TGI = "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 100."
OVERFLOWS = [
    (400, LIMIT + "your messages resulted in 120 tokens. Please reduce the length of the messages."),
    (400, LIMIT + "you requested 170 tokens (120 in the messages, 50 in the completion)."),
    (400, LIMIT + "your request has 120 input tokens."),
    (400, LIMIT + "you requested 50 output tokens and your prompt contains at least 101 input tokens"),
    (400, "Your input exceeds the context window of this model."),
    (400, "The decoder prompt (length 120) is longer than the maximum model length of 100."),
    (400, "The input (120 tokens) is longer than the model's context length (100 tokens)."),
    (400, "Input length (120 tokens) exceeds the maximum allowed length (100 tokens)."),
    (400, "the request exceeds the available context size. try increasing the context size"),
    (400, "The input token count (120) exceeds the maximum number of tokens allowed (100)."),
    (400, "prompt is too long: 120 tokens > 100 maximum"),
    (400, "input length and `max_tokens` exceed context limit: 120 + 50 > 100"),
    (422, TGI + " Given: 120 `inputs` tokens and 50 `max_new_tokens`"),
    (422, TGI),
]


@pytest.mark.parametrize(("status", "message"), OVERFLOWS)
def test_overflow_truncates_but_is_never_a_score_on_the_first_turn(endpoint, status, message):
    def after(turns):
        return lambda body: refusal(status, message) if len(body["messages"]) > 2 * turns else "x"

    [rollout] = endpoint.play(chat(), after(2), max_tokens=50).rollouts
    assert (rollout.reward, rollout.is_truncated, rollout.stop_condition) == (3, True, "context_overflow")
    [rollout] = endpoint.play(chat(), after(0), max_tokens=50).rollouts
    assert (rollout.reward, rollout.error.error) == (None, "ContextOverflow")


@pytest.mark.parametrize(
    "message",
    [
        LIMIT + "you requested {total} tokens (30 in the messages, {asked} in the completion).",
        LIMIT + "you requested {asked} output tokens and your prompt contains at least {least} input tokens",
        "'max_tokens' or 'max_completion_tokens' is too large: {asked}. This model's maximum context length "
        "is 100 tokens and your request has 30 input tokens ({asked} > 100 - 30).",
        "Requested token count exceeds the model's maximum context length of 100 tokens. You requested a "
        "total of {total} tokens: 30 tokens from the input messages and {asked} tokens for the completion.",
        "max_tokens is too large: {asked}. This model supports at most 70 completion tokens.",
        LIMIT
        + "you requested about {total} tokens (20 of text input, 10 of tool input, {asked} in the output)",
        TGI + " Given: 30 `inputs` tokens and {asked} `max_new_tokens`",
        TGI,
        "input length and `max_tokens` exceed context limit: 30 + {asked} > 100, decrease input length",
        "max_tokens: {asked} > 70, which is the maximum allowed number of output tokens for this model",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 70]",
        "max_tokens={asked} cannot be greater than max_model_len=max_total_tokens=100.",
    ],
)
def test_max_tokens_that_is_too_large_shrinks_aloud(endpoint, message, caplog):
    def script(body):
        asked = body["max_tokens"]
        text = message.format(asked=asked, total=asked + 30, least=max(1, 101 - asked))
        return refusal(400, text) if asked > 70 else double(body)

    assert endpoint.play(doubling(2), script, max_tokens=4000, retries=0).summary.avg_reward == 1
    assert 35 <= endpoint.bodies[-1]["max_tokens"] <= 70
    assert caplog.text.count("shrinking it to fit") == 1


@pytest.mark.parametrize(
    ("status", "message"), [(403, "Blocked"), (400, "For this model, the tool was not found")]
)
def test_once_the_endpoint_has_replied_a_refusal_of_one_request_ends_only_its_rollout(
    endpoint, status, message
):
    run = endpoint.play(
        doubling(3), lambda b: refusal(status, message) if double(b) == "2" else double(b), concurrency=1
    )
    assert [r.reward for r in run.rollouts] == [1, None, 1]
