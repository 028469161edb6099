import contextlib
import json
import logging
import socket

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetstream_pt.orchestrator.dialects.messages import MessagesRequest
from jetstream_pt.orchestrator.dialects.responses import ResponsesRequest
from jetstream_pt.orchestrator.openai_requests import ChatRequest, CompletionRequest
from jetstream_pt.serving.http import body as limits
from jetstream_pt.serving.http import reply
from tests.serving.http import rig
from tests.support import wait_until

TEXT, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
GOOD = {
    TEXT: {"prompt": "x", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": "x", "max_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
    f"{MESSAGES}/count_tokens": {"messages": HELLO},
    "/v1/generate": {"max_tokens": 2, "text_content": {"text": "x"}},
    "/tokenize": {"prompt": "x"},
    "/detokenize": {"tokens": [5]},
}
JSON = {"Content-Type": "application/json"}


def post(http, path, **fields):
    return http.post(path, content=json.dumps(GOOD[path] | fields), headers=JSON)


def forced(parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}], "tool_choice": TOOL}


def outcomes(server, outcome):
    return server.metric("jetstream_requests_total", outcome=outcome)


@contextlib.contextmanager
def raw_request(server, path, body, length=None):
    host, port = server.server.addresses["http_port"].split(":")
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {rig.KEY}\r\nContent-Type: application/json\r\n"
    with socket.create_connection((host, int(port)), timeout=120) as connection:
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
        yield connection


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (TEXT, {"temprature": 1}, "temprature", "did you mean 'temperature'"),
        (TEXT, {"use_beam_search": True}, "use_beam_search", "not supported"),
        (TEXT, {"suffix": "tail"}, "suffix", "middle"),
        (TEXT, {"suffix": "tail", "echo": True}, "suffix", "echo"),
        (TEXT, {"suffix": "tail", "prompt": [5]}, "suffix", "text"),
        (TEXT, {"best_of": 3}, "best_of", "equals n"),
        (TEXT, {"temperature": float("nan")}, "temperature", "finite"),
        (TEXT, {"temperature": "1"}, "temperature", "number"),
        (TEXT, {"n": 129}, "n", "128"),
        (TEXT, {"n": True}, "n", "integer"),
        (TEXT, {"stop": ["a"] * 65}, "stop", "64"),
        (TEXT, {"logit_bias": {"300": 1}}, "logit_bias", "300"),
        (TEXT, {"sampler": "greedyy"}, "sampler", "did you mean"),
        (TEXT, {"prompt": None}, "prompt", "string or a valid list"),
        (TEXT, {"prompt": []}, "prompt", "empty"),
        (TEXT, {"prompt": [[5], [300]], "stream": True}, "prompt", "300"),
        (TEXT, {"prompt": [5] * 640}, "prompt", "640"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1024"),
        (TEXT, {"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        (TEXT, {"guided_regex": "("}, "guided_regex", "regex"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "keep one"),
        (TEXT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "json_schema"),
        (TEXT, {"guided_json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "guided_json", "64 levels"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'assistant'"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "messages",
            "served as a text-only model",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "~" * 700}]}, "messages", "640"),
        (CHAT, {"messages": [{"role": "user", "content": "~" * (1 << 20)}]}, "messages", "characters"),
        (CHAT, {"logprobs": True, "top_logprobs": 1000000}, "top_logprobs", "20"),
        (CHAT, {"top_logprobs": 1}, "top_logprobs", "needs logprobs"),
        (CHAT, {"max_completion_tokens": 3}, "max_tokens", "differ"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "not supported"),
        (CHAT, {"verbosity": "low"}, "verbosity", "must be"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "at least one"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice", "'f'"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        (CHAT, forced({"type": "array"}), "tools", "'object'"),
        (CHAT, forced({"properties": {"a": {"$ref": "#/nowhere"}}}), "tools", "nowhere"),
        (CHAT, forced(json.loads('{"items":' * 190 + "{}" + "}" * 190)), "messages", "640"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools", "same name"),
        (CHAT, {"tools": [TOOL] * 129}, "tools", "128"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "guided_regex": "a"}, "guided_regex", "tool_choice"),
        ("/tokenize", {"messages": HELLO}, "prompt", "exactly one"),
        ("/tokenize", {"tools": [TOOL]}, "tools", "with messages"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "299"),
        ("/v1/generate", {"temperature": 1}, "temperature", "unknown"),
        ("/v1/generate", {"text_content": None}, "text_content", "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field(http, path, fields, param, words):
    response = post(http, path, **fields)
    error = response.json()["error"]
    assert response.status_code == (422 if path == "/v1/generate" else 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"] and "\n" not in error["message"]
    assert post(http, path).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "required"),
        (b"[]", 400, "object"),
        (b'{"prompt": ', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"prompt": "\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "x", "seed": %b}' % (b"9" * 5000), 400, "not valid JSON"),
        (b"[" * limits.MAX_NESTING + b"]" * limits.MAX_NESTING, 400, "object"),
        (b"[" * (limits.MAX_NESTING + 1) + b"0" + b"]" * (limits.MAX_NESTING + 1), 400, "200 levels"),
        (b"[" + b"{}," * limits.MAX_BRACKETS + b"0]", 413, "brackets"),
        (b"[" + b'"",' * limits.MAX_STRINGS + b'""]', 413, "strings"),
        (b"," * (limits.MAX_COMMAS + 1), 413, "commas"),
        (b'"' + b'\\"' * 3 * limits.MAX_STRINGS + b'"', 400, "object"),
        (b" " * ((2 << 20) + 1), 413, "2097152 bytes"),
        (iter([b" " * (1 << 20)] * 3), 413, "2097152 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(http, body, status, words):
    response = http.post(TEXT, content=body, headers=JSON)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert post(http, TEXT).status_code == 200


@pytest.mark.parametrize(("path", "allowed"), [(TEXT, "POST"), (f"{RESPONSES}/resp_1", "DELETE, GET")])
def test_a_wrong_method_is_told_every_method_of_its_path(http, path, allowed):
    response = http.put(path, json={})
    assert (response.status_code, response.headers["allow"]) == (405, allowed)


@pytest.mark.parametrize(
    ("path", "name", "right", "wrong"),
    [
        (TEXT, "skip_special_tokens", True, [False, 1]),
        (CHAT, "include_stop_str_in_output", False, [True, 0]),
        (RESPONSES, "background", False, [True, 0, 0.0]),
        (RESPONSES, "top_logprobs", 0, [1, False]),
    ],
)
def test_a_field_of_one_value_tells_booleans_from_numbers(http, path, name, right, wrong):
    assert post(http, path, **{name: right}).status_code == 200
    for value in wrong:
        assert post(http, path, **{name: value}).json()["error"]["message"] == f"{name}: must be {json.dumps(right)}"


@pytest.mark.parametrize("fields", [{"guidance_scale": -101}, {"top_p": 2}, {"stop_sequences": [""]}])
def test_counting_tokens_refuses_a_value_out_of_bounds_as_generating_does(http, fields):
    counted, generated = (post(http, path, **fields) for path in (f"{MESSAGES}/count_tokens", MESSAGES))
    assert (counted.status_code, counted.json()["error"]) == (400, generated.json()["error"])


def test_other_refusals_have_the_error_body_too(http):
    responses = [
        http.post(TEXT, content=json.dumps(GOOD[TEXT])),
        http.get(TEXT),
        http.get("/nothing"),
        post(http, CHAT, model="other"),
    ]
    assert [response.status_code for response in responses] == [415, 405, 404, 404]
    assert all(response.json()["error"].keys() == {"message", "type", "param", "code"} for response in responses)


def test_a_huge_or_stalled_body_is_not_waited_for(server, monkeypatch):
    with raw_request(server, TEXT, "{", length=1 << 40) as connection:
        assert connection.recv(64).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    with raw_request(server, TEXT, "{", length=2) as connection:
        assert connection.recv(64).startswith(b"HTTP/1.1 408")


def test_an_unstreamed_reply_is_bounded(http, monkeypatch):
    monkeypatch.setattr(reply, "MAX_UNSTREAMED_LOGPROBS", 30)
    assert "stream it" in post(http, TEXT, logprobs=20, ignore_eos=True).json()["error"]["message"]
    assert rig.events(post(http, TEXT, logprobs=20, ignore_eos=True, stream=True))[-1] == "[DONE]"


leaves = st.sampled_from([None, True, False, 0, 1, -1, 2**70, 0.5, float("inf"), "", "a", "\x00", "auto", "{}", TOOL])
keys = st.sampled_from(["type", "json", "regex", "role", "content", "function", "name", "schema", "5", "a b", ""])
values = st.recursive(leaves, lambda v: st.lists(v, max_size=2) | st.dictionaries(keys, v, max_size=2), max_leaves=4)


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, CompletionRequest), (CHAT, ChatRequest), (RESPONSES, ResponsesRequest), (MESSAGES, MessagesRequest)],
)
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(data=st.data())
def test_no_value_in_any_field_is_a_server_error(http, path, body, data):
    fields = data.draw(st.dictionaries(st.sampled_from(sorted(body.model_fields)), values, min_size=1, max_size=2))
    assert post(http, path, **fields).status_code in (200, 400, 404)


@pytest.mark.parametrize("authorization", [b"", b"Bearer", b"Bearer wrong", rig.KEY.encode(), b"Bearer \xe9"])
def test_the_key_guards_all_but_health_and_the_page(server, authorization):
    with httpx.Client(base_url=server.url, headers={"Authorization": authorization}) as http:
        assert {post(http, path).status_code for path in GOOD} == {401}
        assert {http.get(path).status_code for path in ("/v1/models", "/v1/samplers", "/metrics", "/health/")} == {401}
        assert {http.get(path).status_code for path in ("/", "/health", "/v1/health")} == {200}


def test_the_official_client_recognises_a_wrong_key(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


def test_request_ids_reach_the_reply_and_the_log_but_prompts_do_not(server, http, caplog):
    caplog.set_level(logging.INFO, "jetstream_pt")
    before = outcomes(server, "invalid")
    response = http.post(TEXT, json={"prompt": "private", "max_tokens": 1}, headers={"X-Request-Id": "mine-1"})
    assert (response.headers["x-request-id"], response.json()["id"]) == ("mine-1", "cmpl-mine-1")
    for refused in ({"prompt": "private", "n": 0}, {"prompt": ""}):
        assert "<" not in http.post(TEXT, json=refused, headers={"X-Request-Id": "<b> x"}).headers["x-request-id"]
    assert "mine-1" in caplog.text and "private" not in caplog.text
    assert outcomes(server, "invalid") == before + 2


def test_a_bug_is_a_500_with_the_request_id_and_no_details(server, llm, monkeypatch, caplog):
    monkeypatch.setattr(llm.service, "prepare", None)
    headers = {"Authorization": f"Bearer {rig.KEY}", "X-Request-Id": "mine-2"}
    response = httpx.post(server.url + TEXT, json=GOOD[TEXT], headers=headers)
    assert (response.status_code, response.headers["x-request-id"]) == (500, "mine-2")
    assert "request mine-2 failed" in caplog.text and "callable" not in response.text


LONG = {"max_tokens": 480, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "requests"),
    [(TEXT, {"n": 128}, 1), (TEXT, {"prompt": ["a", "b"], "n": 64}, 2), (CHAT, {"n": 128}, 1)],
)
def test_a_full_queue_is_429_and_hanging_up_empties_it(server, http, llm, path, fields, requests, stream):
    stats = llm.service.stats
    wait_until(lambda: stats().running + stats().waiting == 0)
    cancelled, steps = outcomes(server, "cancelled"), stats().steps
    with raw_request(server, path, json.dumps(GOOD[path] | LONG | fields | {"stream": stream})):
        wait_until(lambda: stats().running + stats().waiting > 64)
        refusal = post(http, TEXT, n=64, stream=stream)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.json()["error"]["type"] == "rate_limit_error"
    wait_until(lambda: stats().running + stats().waiting + stats().pages_in_use == 0)
    assert outcomes(server, "cancelled") == cancelled + requests
    assert stats().steps - steps < 128 * 480 / llm.service.slots / 2
    assert server.orchestrator.open_requests == 0
    assert post(http, TEXT).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_an_answer_in_blocks_is_held_within_the_total(server, http, monkeypatch, path, stream):
    monkeypatch.setattr(server.orchestrator.held, "limit", 20_000)
    overloaded = outcomes(server, "overloaded")
    response = post(http, path, **LONG, stream=stream)
    assert response.status_code == (200 if stream else 429) and "--max_held_bytes" in response.text
    assert outcomes(server, "overloaded") == overloaded + 1
    wait_until(lambda: server.orchestrator.held.used == 0)


def test_one_bad_prompt_cancels_the_others(server, http):
    cancelled = outcomes(server, "cancelled")
    assert post(http, TEXT, prompt=["a", ""], n=64, **LONG).status_code == 400
    assert (outcomes(server, "cancelled"), server.orchestrator.open_requests) == (cancelled + 1, 0)
