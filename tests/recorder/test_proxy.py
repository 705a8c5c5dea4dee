"""What a client and a server notice of the recorder: nothing."""

import asyncio
import gzip
import json
import socket
import subprocess
import sys
import threading

import aiohttp
import httpx
import pytest
from aiohttp import web

from tests.recorder.servers import ANSWER, CHAT, PROMPT, asking, chat_events, compact, like_vllm, streaming


def test_replies_are_the_servers_own_byte_for_byte(server, recorder, client):
    requests = [
        asking("Café \ud83d", stream=stream, **more)
        for stream in (False, True)
        for more in ({}, {"return_token_ids": True}, {"return_token_ids": False})
    ]
    for request in map(json.dumps, [*requests, asking(stream=True, n=2)]):
        direct, through = httpx.post(server.url + CHAT, content=request), client.post(CHAT, content=request)
        assert through.content == direct.content
        assert through.headers["content-type"] == direct.headers["content-type"]
        assert json.loads(server.bodies[-1])["messages"] == json.loads(request)["messages"]
    assert "7 requests, 8 rows, 48 prompt and 32 answer tokens, 0 dropped" in recorder.stop()
    second_choice = [id + 1 for id in ANSWER]
    ids = [(list(row["prompt_token_ids"]), list(row["token_ids"])) for row in recorder.rows()]
    assert ids == [(PROMPT, ANSWER)] * 7 + [(PROMPT, second_choice)]


def test_other_routes_pass_with_their_headers_and_bytes(server, recorder, client):
    packed, seen = gzip.compress(b"x" * 5000), []

    async def handler(request):
        seen.append((request.method, request.raw_path, await request.read(), request.headers))
        if request.path == "/moved":
            raise web.HTTPTemporaryRedirect(f"{server.url}/there")
        headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
        return web.Response(status=207, body=packed, headers=headers)

    server.handler, large = handler, bytes(range(256)) * 20_000
    reply = client.put("/v1/a%2Fb//c?x=%20&x=2", content=large, headers={"Authorization": "Bearer k"})
    assert (reply.status_code, reply.content) == (207, b"x" * 5000)
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert seen[0][:3] == ("PUT", "/v1/a%2Fb//c?x=%20&x=2", large)
    assert seen[0][3]["Authorization"] == "Bearer k" and "Content-Type" not in seen[0][3]
    assert httpx.head(recorder.url + "/health").headers["content-length"] == str(len(packed))
    assert "Cookie" not in seen[1][3]  # one client's cookie is not another's
    assert client.get("/moved").headers["location"] == "/there"
    assert "0 requests, 0 rows" in recorder.stop()


def test_a_websocket_passes(server, recorder):
    async def handler(request):
        end = web.WebSocketResponse()
        await end.prepare(request)
        await end.send_bytes((await end.receive_str()).encode())
        await end.close(code=4001)
        return end

    async def talk():
        async with (
            aiohttp.ClientSession() as client,
            client.ws_connect(f"{recorder.url}/v1/realtime") as end,
        ):
            await end.send_str("hello")
            return await end.receive_bytes(), (await end.receive()).data

    server.handler = handler
    assert asyncio.run(talk()) == (b"hello", 4001)


@pytest.mark.parametrize("status", [400, 401, 429, 500])
def test_an_error_is_the_one_that_the_clients_own_request_gets(server, recorder, client, status):
    async def handler(request):
        return compact(
            {"error": {"input": await request.json()}}, status=status, headers={"Retry-After": "7"}
        )

    server.handler = handler
    reply = client.post(CHAT, json=asking())
    assert (reply.status_code, reply.headers["retry-after"]) == (status, "7")
    if status == 400:
        assert reply.json() == {"error": {"input": asking()}}
    else:
        assert len(server.bodies) == 1
    assert "1 dropped (1 x the server gave an error)" in recorder.stop()


def test_a_server_that_takes_no_unknown_options_is_recorded_as_text(server, recorder, client):
    async def handler(request):
        if (await request.json()).keys() - {"model", "messages", "stream"}:
            return web.Response(status=422, text="unknown field")
        return await like_vllm(request)

    server.handler = handler
    assert client.post(CHAT, json=asking(stream=True)).content == b"".join(chat_events({}))
    recorder.stop()
    (row,) = recorder.rows()
    assert row["request"] == {"messages": asking()["messages"]}
    assert row["response"]["choices"][0]["message"] == {"role": "assistant", "content": "Oak"}


def test_each_chunk_is_passed_on_before_the_next_is_written_and_hanging_up_cancels(server, recorder, client):
    cancelled = threading.Event()

    async def handler(request):
        try:
            if (await request.json()).get("stream"):
                await streaming(request, list(chat_events({"return_token_ids": True}))[:2])
            await asyncio.Future()
        finally:
            cancelled.set()

    server.handler = handler
    with client.stream("POST", CHAT, json=asking(stream=True)) as reply:
        assert any('"content":"O"' in line for line in reply.iter_lines())
    assert cancelled.wait(60)
    cancelled.clear()
    with pytest.raises(httpx.ReadTimeout):
        client.post(CHAT, json=asking(), timeout=httpx.Timeout(60, read=1))
    assert cancelled.wait(60)
    assert "0 rows, 0 prompt and 0 answer tokens, 2 dropped (2 x the client hung up)" in recorder.stop()


def test_stopping_lets_the_requests_in_flight_end_even_if_they_are_still_being_sent(recorder, client):
    body = json.dumps(asking(stream=True)).encode()

    def slowly():
        yield body[:10]
        httpx.get(recorder.url + "/metrics")  # by now it has seen the beginning
        recorder.process.terminate()
        assert any("Stopping once" in line for line in recorder.process.stdout)
        yield body[10:]

    assert client.post(CHAT, content=slowly()).content == b"".join(chat_events({}))
    assert recorder.process.wait(60) == 0 and len(recorder.rows()) == 1


def test_a_key_in_the_servers_address_is_not_shown(server, tmp_path):
    command = [sys.executable, "-m", "flows.cli", "record", f"{server.url}/sk-secret", tmp_path, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        process.terminate()
    assert f"Recording {server.url}/*** to" in first_line


def test_a_malformed_request_does_not_bring_its_key_into_the_output(recorder):
    with socket.create_connection(("127.0.0.1", httpx.URL(recorder.url).port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sk-secret\r\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    recorder.process.terminate()
    assert "sk-secret" not in recorder.process.stdout.read()


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        (
            'vllm:spec_decode_num_drafts_total{engine="0"} 30\n'
            'vllm:spec_decode_num_drafts_total{engine="1"} 10\n'
            'vllm:spec_decode_num_accepted_tokens_total{engine="0"} 50\n'
            'vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 25\n',
            "acceptance length 2.250",
        ),
        (
            'sglang:spec_accept_length{dp="0"} 2.5\nsglang:spec_accept_length{dp="1"} 2.0',
            "acceptance length 2.250",
        ),
        ("vllm:spec_decode_num_drafts_total <html>", "the server's metrics show no draft"),
    ],
)
def test_it_shows_the_acceptance_length_of_the_draft_in_service(server, recorder, metrics, shown):
    server.metrics = metrics
    assert recorder.stop().endswith(shown)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["localhost:8000", "logs"], "Write it like http://127.0.0.1:8000"),
        (["http://me:secret@127.0.0.1:8000", "logs"], "without a key"),
        (["http://localhost:8001/v1", "logs"], "the server's own port"),
        (["http://localhost:8000", "logs", "--max-size", "20"], "Write it like 500MB or 20GB"),
        (["http://localhost:8000", "file/logs"], "Cannot record to file/logs"),
        (["http://localhost:8000", "shared"], "all users share it"),
        (["http://localhost:1", "logs", "--port", "TAKEN"], "Choose another --port"),
    ],
)
def test_a_wrong_command_is_refused_with_its_fix(server, tmp_path, arguments, words):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    arguments = [each.replace("TAKEN", str(server.port)) for each in arguments]
    command = [sys.executable, "-m", "flows.cli", "record", *arguments]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, words in ended.stderr, "secret" in ended.stderr) == (2, True, False)
    assert (tmp_path / "shared").stat().st_mode & 0o7777 == 0o1777
