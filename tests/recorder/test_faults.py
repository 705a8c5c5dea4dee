"""A fault of the recorder costs rows, and never a request."""

import random
import resource
import shutil
import signal
import threading
from array import array

import httpx
import pytest
from aiohttp import web

from eagle3pipe.recorder.status import Traffic
from eagle3pipe.recorder.writer import RowWriter
from eagle3pipe.store.recordings import RecordingFile
from scripts.tools.recorder_process import recorded_rows, recording
from tests.pipeline.runs import wait_for
from tests.recorder.servers import CHAT, asking, chat_events, chat_reply, compact, like_vllm, streaming


def ask(client, seed, tokens=2000):
    """Send a prompt of its own, check the reply, and return the prompt."""
    prompt = random.Random(seed).choices(range(160_000), k=tokens)
    assert client.post(CHAT, json=asking(prompt=prompt)).json() == chat_reply({})
    return prompt


def prompts_in(recorder):
    return [list(row["prompt_token_ids"]) for row in recorder.rows()]


def test_a_full_disk_costs_rows_until_there_is_room_again(recorder, client):
    """A limit on the size of files fails writes as a full disk does, also in the middle of one."""

    def limit_files(size):
        resource.prlimit(recorder.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    before = ask(client, 0)
    wait_for(recorder.rows)
    (first_file,) = recorder.folder.iterdir()
    limit_files(first_file.stat().st_size + 1000)
    for seed in (1, 2, 3):
        ask(client, seed, 50_000)
    assert any("3 x writing failed: File too large" in line for line in recorder.process.stdout)
    limit_files(resource.RLIM_INFINITY)
    after = ask(client, 1, 50_000)  # it must not refer to the row that was lost
    assert "5 requests, 2 rows" in recorder.stop()
    assert prompts_in(recorder) == [before, after] and len(list(recorder.folder.iterdir())) == 2


def test_a_stuck_disk_costs_rows_and_nobody_waits_for_it(tmp_path, monkeypatch):
    stuck, freed, append = threading.Event(), threading.Event(), RecordingFile.append

    def slowly(file, row):
        stuck.set()
        freed.wait()
        append(file, row)

    monkeypatch.setattr(RecordingFile, "append", slowly)
    traffic = Traffic()
    writer = RowWriter(tmp_path / "logs", 10**9, traffic)
    for _ in range(1100):
        writer.submit([{"prompt_token_ids": array("I", [1]), "token_ids": array("I", [2])}])
        stuck.wait()
    assert "75 dropped (75 x the disk is too slow)" in traffic.describe()
    freed.set()
    writer.close()
    assert len(recorded_rows(tmp_path / "logs")) == 1025


def test_rows_are_readable_while_it_runs_after_a_kill_and_beside_the_next_recorders(server, recorder, client):
    prompts = [ask(client, seed) for seed in range(5)]
    wait_for(lambda: prompts_in(recorder) == prompts, seconds=60)
    recorder.process.send_signal(signal.SIGKILL)
    recorder.process.wait()
    with recording(server.url, recorder.folder) as again, httpx.Client(base_url=again.url) as next_client:
        prompts.append(ask(next_client, 0))
        again.stop()
    assert prompts_in(recorder) == prompts


def test_a_server_that_restarts_is_recorded_again(server, recorder, client):
    prompts = [ask(client, 0)]
    server.stop()
    reply = client.post(CHAT, json=asking())
    assert reply.status_code == 502 and "no reply from the server" in reply.json()["error"]["message"]
    server.start()
    prompts.append(ask(client, 1))
    server.stop()
    server.start()  # no request has met the gap, so no dead connection may be kept
    prompts.append(ask(client, 2))
    assert "1 dropped (1 x the server did not answer)" in recorder.stop()
    assert prompts_in(recorder) == prompts


def test_a_reply_that_is_cut_off_reaches_the_client_as_cut_off(server, recorder, client):
    arrived = threading.Event()

    async def handler(request):
        if (await request.json()).get("stream"):
            response = await streaming(request, list(chat_events({"return_token_ids": True}))[:2])
            arrived.wait(60)
        else:
            response = web.StreamResponse(headers={"Content-Length": "100"})
            await response.prepare(request)
            await response.write(b'{"choices": [')
        request.transport.close()
        return response

    server.handler, received = handler, b""
    with (
        pytest.raises(httpx.RemoteProtocolError),
        client.stream("POST", CHAT, json=asking(stream=True)) as reply,
    ):
        for data in reply.iter_bytes():
            received += data
            if received == b"".join(list(chat_events({}))[:2]):
                arrived.set()
    assert arrived.is_set()
    assert client.post(CHAT, json=asking()).status_code == 502
    server.handler = like_vllm
    prompts = [ask(client, 0)]
    assert "2 dropped" in recorder.stop() and prompts_in(recorder) == prompts


def test_what_cannot_be_read_passes_unchanged(server, recorder, client):
    events = list(chat_events({}))
    streams = [
        [*events[:2], b"data: {broken\n\n", b": ping\n\n", *events[2:], b"data: no line end"],
        [*events[:2], b'data: {"error": {"message": "out of memory"}}\n\n', events[-1]],
    ]
    short_of_ids = chat_reply({}) | {"choices": 7}
    bodies = [b"<html>\xff", b"[1]", b"{}", b"", compact(short_of_ids).body]

    async def handler(request):
        return await streaming(request, sent) if isinstance(sent, list) else web.Response(body=sent)

    server.handler = handler
    for sent in [*streams, *bodies]:
        expected = b"".join(sent) if isinstance(sent, list) else sent
        assert client.post(CHAT, json=asking()).content == expected
    sent = compact(chat_reply({})).body
    for body in (b"not JSON", b"[]", b'[["a", 1]]', b"[" * 100_000):
        assert (client.post(CHAT, content=body).content, server.bodies[-1]) == (sent, body)
    status = recorder.stop()
    assert "11 requests, 0 rows" in status and "9 x the request or its reply could not be read" in status


def test_files_rotate_stand_alone_and_stay_under_the_cap(server, tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir(0o755)
    (folder / "notes.txt").write_text("x" * 2_000_000)
    with recording(server.url, folder, "--max-size", "1MB") as recorder:
        with httpx.Client(base_url=recorder.url) as client:
            prompts = [ask(client, number // 4, 5000 * (1 + number % 4)) for number in range(100)]
        recorder.stop()
    files = sorted(folder.glob("*.zst"))
    assert 700_000 < sum(file.stat().st_size for file in files) <= 10**6
    kept = [list(row["prompt_token_ids"]) for file in files for row in recorded_rows(file)]
    assert 40 < len(kept) < 100 and kept == prompts[-len(kept) :]
    assert (folder / "notes.txt").exists()
    assert {path.stat().st_mode & 0o777 for path in [folder, *files]} == {0o700, 0o600}


def test_deleting_the_open_file_or_the_folder_loses_no_later_row(recorder, client):
    ask(client, 0)
    wait_for(recorder.rows)
    shutil.rmtree(recorder.folder)
    prompt = ask(client, 0)
    recorder.stop()
    assert prompts_in(recorder) == [prompt] and recorder.folder.stat().st_mode & 0o777 == 0o700
