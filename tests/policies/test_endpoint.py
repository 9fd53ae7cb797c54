import asyncio
import json

import pytest
from aiohttp import web
from support import calls, delta, double, doubling, events, in_turn, play, refusal

import envyard as ey


def echo(text: str) -> str:
    return text


def tool_env():
    return ey.ToolEnv([{"question": "go"}], ey.Rubric([lambda reply: reply == "ok"]), [echo])


def test_it_asks_for_a_stream_and_accepts_plain_json(endpoint, monkeypatch):
    monkeypatch.setenv("MY_KEY", "k")
    sampling = {"top_p": 0.5, "extra_body": {"top_k": 3}}
    run = endpoint.play(
        doubling(1), api_key_var="MY_KEY", max_tokens=9, temperature=0, sampling_args=sampling
    )
    assert (run.summary.avg_reward, run.summary.usage.input_tokens) == (1, 7)
    assert endpoint.requests[0].headers["Authorization"] == "Bearer k"
    assert endpoint.bodies == [
        {
            "model": "scripted",
            "messages": [{"role": "user", "content": "0"}],
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": 9,
            "temperature": 0,
            "top_p": 0.5,
            "top_k": 3,
        }
    ]


def test_a_stream_is_put_together_however_it_is_cut(endpoint):
    def piece(index, arguments, **head):
        return delta(
            tool_calls=[{"index": index, "id": head.get("id"), "function": {**head, "arguments": arguments}}]
        )

    chunks = [
        delta(role="assistant", content=None, reasoning_content="hm"),
        delta(content="é😀"),
        piece(0, '{"text"', id="a", name="echo"),
        piece(1, '{"text": "2"}', id="b", name="echo"),
        piece(0, ': "1"}'),
        delta("tool_calls"),
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 6}},
    ]

    async def dribble(body):
        if len(body["messages"]) > 1:
            return events(delta(content="o"), delta("stop", content="k"), done=False)
        response = web.StreamResponse()
        await response.prepare(endpoint.requests[-1])
        text = ": ping\r\n\r\n" + "".join(f"data:{json.dumps(c, ensure_ascii=False)}\r\n\r\n" for c in chunks)
        for start in range(0, len(text.encode()), 3):
            await response.write(text.encode()[start : start + 3])
            await asyncio.sleep(0)
        return response

    [rollout] = endpoint.play(tool_env(), dribble).rollouts
    first, one, two, _ = rollout.completion
    assert (first["content"], first["reasoning_content"]) == ("é😀", "hm")
    assert [(m["tool_call_id"], m["content"]) for m in (one, two)] == [("a", "1"), ("b", "2")]
    assert (rollout.reward, rollout.token_usage.output_tokens) == (1, 6)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_is_kept_sent_back_within_tool_loops_and_never_graded(endpoint, field):
    script = in_turn({**calls(("echo", '{"text": "x"}')), field: "first"}, {"content": None, field: "ok"})
    [rollout] = endpoint.play(tool_env(), script).rollouts
    assert endpoint.bodies[1]["messages"][1][field] == "first"
    assert rollout.completion[-1] == {"role": "assistant", "content": "", "reasoning_content": "ok"}
    assert rollout.reward == 0


def test_reasoning_is_not_sent_back_after_a_users_turn(endpoint):
    class Chat(ey.MultiTurnEnv):
        def env_response(self, messages, state):
            return "and?"

    endpoint.play(Chat([{"question": "go"}], max_turns=2), lambda _: {"content": "a", "reasoning": "b"})
    assert endpoint.bodies[1]["messages"][1] == {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ("max_tokens", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        ("stream_options", "Unexpected fields in the request: {'stream_options'}"),
        ("stream", "Your organization must be verified to stream this model."),
    ],
)
def test_a_refused_field_is_learned_once_and_costs_no_retry(endpoint, field, complaint):
    run = endpoint.play(
        doubling(8),
        lambda body: refusal(400, complaint) if body.get(field) else double(body),
        max_tokens=5,
        retries=0,
        concurrency=2,
    )
    assert (run.summary.scored, run.summary.avg_reward) == (8, 1)
    assert len(endpoint.bodies) <= 10
    assert endpoint.bodies[-1]["max_completion_tokens" if field == "max_tokens" else "max_tokens"] == 5


@pytest.mark.parametrize("sent_back", [" 4", "It is 4"])
def test_a_prefill_is_continued(endpoint, sent_back):
    [rollout] = endpoint.play(doubling(1, prefill="It is"), lambda _: sent_back).rollouts
    assert endpoint.bodies[0]["messages"][-1] == {"role": "assistant", "content": "It is"}
    assert endpoint.bodies[0]["continue_final_message"]
    assert rollout.completion == [{"role": "assistant", "content": "It is 4"}]


def test_a_refused_prefill_is_dropped_aloud(endpoint, caplog):
    def script(body):
        unknown = "continue_final_message" in body
        return (
            refusal(400, "Unrecognized request argument: continue_final_message") if unknown else double(body)
        )

    assert endpoint.play(doubling(2, prefill="It is"), script).summary.avg_reward == 1
    assert caplog.text.count("without the prefill") == 1


def test_a_server_that_chokes_on_malformed_arguments_gets_them_wrapped(endpoint):
    def script(body):
        if len(body["messages"]) == 1:
            return calls(("echo", "{oops"))
        try:
            json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"])
        except ValueError as error:
            return refusal(400, str(error))
        return "ok"

    [rollout] = endpoint.play(tool_env(), script, retries=0).rollouts
    assert (rollout.reward, rollout.completion[0]["tool_calls"][0]["function"]["arguments"]) == (1, "{oops")


def test_each_rollout_has_its_own_seed_and_a_second_run_the_same(endpoint):
    for seed in (1, 1, 2):
        endpoint.play(doubling(3), rollouts_per_example=2, seed=seed)
    first, again, other = ({body["seed"] for body in endpoint.bodies[i : i + 6]} for i in (0, 6, 12))
    assert (len(first), first, first & other) == (6, again, set())


def test_the_proxy_comes_from_the_environment(endpoint, monkeypatch):
    monkeypatch.setenv("http_proxy", endpoint.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    closed = "http://127.0.0.1:1/v1"
    assert play(doubling(1), "scripted", base_url=closed).summary.avg_reward == 1
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(ey.UsageError, match="never answered"):
        play(doubling(1), "scripted", base_url=closed, retries=0)


def test_content_in_parts_is_joined_without_its_reasoning(endpoint):
    parts = [{"type": "reasoning", "text": "1"}, {"type": "text", "text": "0"}]
    assert endpoint.play(doubling(1), lambda _: {"content": parts}).summary.avg_reward == 1
