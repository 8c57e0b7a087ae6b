"""The judge, with nothing set, against a server that enforces each provider's rules."""

import json
import time

import pytest
from local_judge import serving
from scoring_kit import sample, scores, totals

from rlhf.errors import RunError

KEY = "made-up-key-1"


def error(message, status=400, **fields):
    return status, {}, json.dumps({"error": {"message": message, "type": "invalid_request_error", **fields}})


def answer(content='{"reason": "Fine.", "score": 7}', finish_reason="stop"):
    return 200, {}, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]})


def schema_of(body):
    return body.get("response_format", {}).get("json_schema", {})


def openai_reasoning(request):
    if "max_tokens" in request.body:
        return error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", param="max_tokens")
    if request.body.get("temperature", 1) != 1:
        return error("Unsupported value: 'temperature' does not support 0.", code="unsupported_value")
    return answer() if request.body["max_completion_tokens"] > 5000 else answer("", "length")


def anthropic(request):
    if schema_of(request.body).get("strict") is not True:
        return error("response_format.json_schema.strict: Field required")
    if "maxLength" in json.dumps(schema_of(request.body)):
        return error("response_format.json_schema: For 'string' type, property 'maxLength' is not supported")
    return error("`temperature` is deprecated for this model.") if "temperature" in request.body else answer()


def azure(request):
    if request.path != "/openai/deployments/mine/chat/completions?api-version=2024-06-01":
        return error("Resource not found", 404)
    if request.headers["api-key"] != KEY or request.key:
        return error("Access denied", 401)
    if "max_completion_tokens" in request.body:
        return error("Unrecognized request argument supplied: max_completion_tokens")
    refusal = "response_format value as json_schema is enabled only for api versions 2024-08-01-preview and later"
    return error(refusal) if schema_of(request.body) else answer()


def mistral(request):
    if "max_completion_tokens" in request.body:
        return error("Extra inputs are not permitted", 422)
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": '{"score": 1}?'}]}
    return answer([thinking, {"type": "text", "text": '{"reason": "Fine.", '}, {"type": "text", "text": '"score": 7}'}])


def deepseek(request):
    if schema_of(request.body):
        return error("This response_format type is unavailable now")
    return answer() if request.body["max_tokens"] > 2000 else answer("", "length")


def gemini(request):
    if {"max_tokens", "max_completion_tokens"} <= request.body.keys():
        return error("max_tokens and max_completion_tokens cannot both be set")
    is_refused = '"enum"' in json.dumps(request.body)
    return (
        (400, {}, json.dumps([{"error": {"message": "enum: only allowed for STRING type"}}]))
        if is_refused
        else answer()
    )


def groq(request):
    return error("This model does not support response format `json_schema`.") if schema_of(request.body) else answer()


def together(request):
    return answer(finish_reason="eos")


@pytest.mark.parametrize("provider", [openai_reasoning, anthropic, azure, mistral, deepseek, gemini, groq, together])
def test_each_provider_grades_with_nothing_set(provider, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with serving(rules=provider) as judge:
        deployment = judge.url.replace("/v1", "/openai/deployments/mine?api-version=2024-06-01")
        batch = [sample(str(number)) for number in range(12)]
        assert totals(batch, {"judge": deployment if provider is azure else judge.url, "concurrency": 3}) == [0.7] * 12
    # What was refused once is not sent with the later requests.
    assert len(judge.requests) <= 12 * (1 + (provider is deepseek)) + 6


def test_what_the_user_set_is_never_changed():
    with serving(rules=openai_reasoning) as judge:
        with pytest.raises(RunError, match="does not support 0"):
            scores([sample("a")], {"judge": judge.url, "args": {"temperature": 0.5}})
        assert totals([sample("a")], {"judge": judge.url, "args": {"max_completion_tokens": 6000}}) == [0.7]
        with pytest.raises(RunError, match="cut at `max_tokens`"):
            scores([sample("a")], {"judge": judge.url, "max_tokens": 50})


def test_a_refusal_of_one_text_does_not_change_how_the_others_are_graded():
    def rules(request):
        text = json.loads(request.body["messages"][1]["content"])["response"]
        return error(f"Too long: {text}") if "temperature" in text else answer()

    with serving(rules=rules) as judge:
        batch = [sample("a"), sample("temperature is not supported"), sample("b")]
        assert [score.value for score in scores(batch, {"judge": judge.url, "concurrency": 1})] == [0.7, None, 0.7]
    assert [request.body["temperature"] for request in judge.requests] == [0] * 3


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (answer('{"score": 9, "reason": "Nearly a perfect score: 1 small slip."}'), 0.9),
        (answer('{"reason": "It ends in </think>.", "score": 9}'), 0.9),
        (answer('<think>{"score": 2}</think>Here: {"reason": "{sic}", "score": 9}'), 0.9),
        (answer("Score: 3 (max score: 10)"), 0.3),
        (answer('{"score": 2} or {"score": 9}'), None),
        (answer('{"parts": {"score": 9}}'), None),
        (answer('{"reason": "A perfect score: 10"}'), None),
        (answer('{"score": true}'), None),
        (answer("It would need a score: 10 to pass."), None),
        (answer("\\boxed{4} is right.\nScore: 10"), 1),
        *[
            (answer(f"Score:{rest}"), None)
            for rest in ("\n1. Right", " 4 (out of 5)", " 4 of 5", " 3 is harsh", " 7-8")
        ],
        (answer("Score: 70%"), None),
        (answer("Score: 7/100"), None),
        (answer('<think>{"score": 2}'), None),
        (answer('{\n"reason": "Perfect.",\n"score": 1'), None),
        *[(answer('{"score": 1}', reason), None) for reason in ("abort", "error", "model_length", "content_filter")],
        (answer(None, "content_filter: PROHIBITED_CONTENT"), 0),
    ],
)
def test_a_grade_is_read_only_from_its_place_in_a_complete_reply(reply, expected):
    with serving(lambda case, _: reply if case["response"] == "?" else 5) as judge:
        found, *_ = scores([sample("?"), sample("a"), sample("b")], {"judge": judge.url})
    assert (found.value, found.parts["judge/failed"]) == (expected, not expected)


def test_a_request_that_hangs_is_sent_again(waits):
    delays = iter([1.5, 0])
    with serving(lambda *_: time.sleep(next(delays)) or 5) as judge:
        assert totals([sample("a")], {"judge": judge.url, "timeout": 3}) == [0.5]


def test_an_outage_with_the_status_500_is_waited_out(waits):
    replies = iter([5, *[(500, {}, "")] * 10, 7])
    with serving(lambda *_: next(replies)) as judge:
        assert totals([sample("a"), sample("b")], {"judge": judge.url, "concurrency": 1}) == [0.5, 0.7]


def test_a_rate_limit_is_waited_out_for_minutes_and_no_longer(waits, caplog):
    inside_a_200 = 200, {}, json.dumps({"error": {"code": 429, "message": "Rate limit exceeded"}})
    replies = iter([(429, {}, "busy")] * 9 + [inside_a_200, (529, {"retry-after-ms": "250"}, ""), 8])
    with serving(lambda *_: next(replies)) as judge:
        assert totals([sample("a")], {"judge": judge.url}) == [0.8]
    assert sum(waits) > 120 and waits[-1] == 0.25 and caplog.text.count("Retrying for up to 600 s") == 1
    waits.clear()
    with serving(lambda *_: (429, {}, "busy")) as judge, pytest.raises(RunError, match="still answered HTTP 429"):
        scores([sample("a")], {"judge": judge.url})
    assert 590 < sum(waits) < 670


@pytest.mark.parametrize(
    "reply", [error("No credit", 429, type="insufficient_quota"), (503, {"x-should-retry": "false"}, "")]
)
def test_what_cannot_pass_is_not_asked_again(reply):
    with serving(lambda *_: reply) as judge, pytest.raises(RunError, match="waiting would not change"):
        scores([sample("a")], {"judge": judge.url})
    assert len(judge.requests) == 1


@pytest.mark.parametrize("named", [False, True])
def test_a_key_that_was_not_named_goes_to_no_second_host(monkeypatch, caplog, named):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with serving(lambda *_: 5) as first, serving(lambda *_: 5) as second:
        own = {"api_key_env": "JUDGE_API_KEY"} if named else {}
        scores([sample("a")], {"judge": first.url} | own, {"judge": second.url, "name": "other"})
    assert [judge.requests[0].key for judge in (first, second)] == [f"Bearer {KEY}" if named else None, None]
    assert "may be meant for another host" in caplog.text


def test_a_key_that_was_not_named_never_travels_in_the_clear(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with serving(lambda *_: (401, {}, "")) as proxy:  # it stands in for the network
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(RunError, match=r"plain http would expose it.*`api_key_env: JUDGE_API_KEY`"):
            scores([sample("a")], {"judge": "http://judge.invalid/v1"})
        with serving(lambda *_: 5) as local:
            scores([sample("a")], {"judge": local.url})
    assert [request.key for request in (*proxy.requests, *local.requests)] == [None, f"Bearer {KEY}"]
