"""Who is answered, and what is left after a kill or a full disk."""

import errno
import io
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from PIL import Image

import dkt
from dkt.io.output import claim
from tests.review.piles import RefusedError, Tab, pile, table, truth


def test_only_the_page_itself_is_answered(serve, tmp_path):
    tab = serve()
    port = tab.origin.rpartition(":")[2]
    assert tab.origin == f"http://127.0.0.1:{port}"
    assert f"-L {port}:127.0.0.1:{port} " in tab.page.tunnel
    assert tab.url in tab.page._repr_html_()
    refused = [tab.web.get(f"{tab.origin}/{path}") for path in ("", "x/", "x/pictures/small/0")]
    refused.append(tab.get("", headers={"Host": f"elsewhere.example:{port}"}))
    for origin in None, "null", "http://elsewhere.example", "http://127.0.0.1:1":
        url, headers = f"{tab.url}actions/add_class", {"Origin": origin}
        refused.append(tab.web.post(url, json={"name": "x"}, headers=headers))
    assert {response.status_code for response in refused} == {403}
    assert not (tmp_path / "labels.csv").exists()

    tunnelled = tab.get("", headers={"Host": "localhost:9999"})
    assert tunnelled.ok
    for response in tunnelled, refused[0], tab.get("job.js"), tab.get("pictures/small/0"):
        policy = response.headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert response.headers["X-Content-Type-Options"] == "nosniff"
    ticket = tab.page.ticket()
    assert [tab.web.get(ticket).url, tab.web.get(ticket).status_code] == [tab.url, 403]


def test_only_the_pools_pictures_and_the_pages_files_are_served(serve):
    tab = serve()
    assert Image.open(io.BytesIO(tab.get("pictures/large/89").content)).size == (8, 6)
    paths = "pictures/small/90", "pictures/small/-1", "pictures/small/ant-0.png", "server.py"
    for path in *paths, "..%2Fserver.py", "labels.csv":
        assert tab.get(path).status_code == 404
    card = tab("batch")["cards"][0]
    for action, details, status in [
        ("open", {}, 404),
        ("label", {}, 400),
        ("label", {"cards": [card | {"id": -1, "answer": "x"}]}, 422),
        ("undo", {"change": "never"}, 422),
    ]:
        with pytest.raises(RefusedError, match=f"^{status}"):
            tab(action, **details)


def test_a_file_has_one_server(serve, tmp_path):
    store, out = pile(tmp_path), tmp_path / "labels.csv"
    first = serve(store)
    second = serve(store)  # as when a notebook's cell is run again
    with pytest.raises(requests.ConnectionError):
        first("look")
    with pytest.raises(dkt.InputError, match="Another run"), claim(out):
        pass
    with pytest.raises(dkt.InputError, match="--port"):
        serve(store, "other.csv", port=int(second.origin.rpartition(":")[2]))
    second.page.close()
    with claim(out), ThreadPoolExecutor(1) as other, pytest.raises(dkt.InputError, match="Another"):
        other.submit(serve, store).result()


@pytest.mark.parametrize("failing", [1, 2])  # the journal's write, and the file's
def test_a_full_disk_loses_nothing_and_says_so(serve, tmp_path, monkeypatch, failing):
    tab, out = serve(), tmp_path / "labels.csv"
    cards = tab("batch")["cards"]
    tab.answer(cards[:2])
    before, calls = out.read_bytes(), []

    def fsync(file):
        calls.append(file)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RefusedError, match=r"^507.*No space"):
        patch.setattr(os, "fsync", fsync)
        tab.answer(cards[2:4], "dog")
    assert out.read_bytes() == before
    assert not list(tmp_path.glob("*.partial"))
    tab.answer(cards[4:5])
    assert len(table(out)) == 3
    assert "dog" not in dict(tab.summary["classes"])
    assert serve()("look")["summary"]["missing"] == 0


def test_a_killed_command_has_saved_all_that_it_confirmed(serve, tmp_path):
    store, done = pile(tmp_path), {}
    words = "classify", "review", store.path, "--out", "labels.csv", "--workers", "1"
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "dkt", *words], **options) as command:
        try:
            tab = Tab(command.stdout.readline().split()[-1])
            assert re.search(r"ssh -N -L \d+:127.0.0.1:\d+ ", command.stdout.readline())
            with ThreadPoolExecutor(1) as killer, pytest.raises(requests.RequestException):
                for card in tab("batch")["cards"] * 100:
                    tab.answer([card])
                    done[f"pile/{card['name']}"] = truth(card)
                    if len(done) == 5:
                        killer.submit(command.send_signal, signal.SIGKILL)
        finally:
            command.kill()
    assert done.items() <= table(tmp_path / "labels.csv")["label"].to_dict().items()
    assert not {f"pile/{card['name']}" for card in serve(store)("batch")["cards"]} & done.keys()
