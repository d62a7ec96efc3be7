"""Conversations by every way into a server."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from tests.pretrained.support import CHAT, MESSAGES, hf, save, talk

RUN = "/v1/pipelines/talk/run"
QUESTIONS = [talk("a b"), talk("c", "d e f", "g"), talk("h i j k")]


@pytest.fixture(scope="module", autouse=True)
def answers(rest_server, allowed_folder):
    """Of each question alone."""
    folder = allowed_folder / "talker"
    save(folder, "LlamaForCausalLM", CHAT)
    modules = [hf("chat", "Chat", folder), hf("new", "Generate", folder, max_new_tokens=3)]
    modules += [hf("text", "Decode", folder), {"name": "same", "type": "Identity"}]
    modules[-1]["inputs"] = "messages"
    spec = {"name": "talk", "inputs": MESSAGES, "modules": modules, "outputs": ["text", "same"]}
    rest_server.create(spec | {"batching": {"max_size": 8}})
    replies = [rest_server.http.post(RUN, json={"inputs": {"messages": q}}) for q in QUESTIONS]
    yield [reply.json()["outputs"]["text"][0] for reply in replies]
    rest_server.http.delete("/v1/pipelines/talk")


def test_json_a_form_the_client_and_merged_requests(http, client, answers):
    expected = {"text": answers, "same": QUESTIONS}
    assert len(set(answers)) > 1
    assert http.post(RUN, json={"inputs": {"messages": QUESTIONS}}).json()["outputs"] == expected
    fields = [("messages", (None, json.dumps(question))) for question in QUESTIONS]
    assert http.post(RUN, files=fields).json()["outputs"] == expected
    assert client.run("talk", messages=QUESTIONS) == expected
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda row: client.run("talk", messages=[row]), QUESTIONS * 6)
        assert [result["text"][0] for result in found] == answers * 6


def test_a_long_body_arrives_whole(http):
    call = {"role": "assistant", "content": "", "tool_calls": [{"x": [*range(60_000)]}]}
    rows = [[call], *QUESTIONS * 300]
    reply = http.post(RUN, json={"inputs": {"messages": rows}, "outputs": ["same"]})
    assert reply.json()["outputs"]["same"] == rows


def test_tritons_client_sends_each_as_json(rest_server, http, answers):
    assert http.get("/v2/models/talk").json()["inputs"][0]["datatype"] == "BYTES"
    given = triton.InferInput("messages", [3], "BYTES")
    given.set_data_from_numpy(np.array(list(map(json.dumps, QUESTIONS)), object))
    with triton.InferenceServerClient(rest_server.url.removeprefix("http://")) as client:
        result = client.infer("talk", [given], outputs=[triton.InferRequestedOutput("text")])
    assert [text.decode() for text in result.as_numpy("text")] == answers


def test_an_unknown_role_names_its_row(http):
    rows = [*QUESTIONS, [{"role": "robot", "content": "a"}]]
    reply = http.post(RUN, json={"inputs": {"messages": rows}})
    assert reply.status_code == 422
    assert "'messages'[3]: message 1 has the unknown role 'robot'" in reply.json()["error"]
