import json
import re

import pytest

from dkt.report.page import write_page
from dkt.store.runs import RUN


@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        ("/home/secret/My Photos/pool", "…/pool"),
        (["/home/secret/a.mp4", "/home/secret/b.mp4"], "…/a.mp4, …/b.mp4"),
        ("9 boxes: /home/secret/0.png and 8 more", "9 boxes: …/0.png and 8 more"),
        ("/home/secret/a.csv, /home/secret/b/", "…/a.csv, …/b/"),
        ({"fox": "/home/secret/mentor.py:find"}, "fox: …/mentor.py:find"),
        ("hf:/home/secret/weights", "hf:…/weights"),
        ("file:///home/secret/photos", "…/photos"),
        (
            "ftp://me:secret@example.org/a/photos?token=secret",
            "ftp://me:***@example.org/a/photos?token=***",
        ),
        ("hf:owner/model", "hf:owner/model"),
        ("cat/dog/fox", "cat/dog/fox"),
    ],
)
def test_a_page_names_inputs_without_their_folders(tmp_path, setting, shown):
    (run := tmp_path / "secret" / "run").mkdir(parents=True)
    record = RUN.attrs | {"job": "detect", "settings": {"pool": setting}, "versions": {}}
    (run / "settings.json").write_text(json.dumps(record))
    page = write_page(run, "page.html").read_text()
    assert f"<dd>{shown}</dd>" in page
    assert "secret" not in page


def test_settings_are_in_plain_words(tmp_path):
    settings = {"senses": "dict", "pool frames": [None] * 3, "test frames": [5, None, 10]}
    settings |= {"self training": True, "transfer": False, "seed": 0, "kind": None}
    settings |= {"model": {"shares": {"head": 0.123456}, "step": None, "fast": True}}
    record = RUN.attrs | {"job": "detect", "settings": settings, "versions": {}}
    (tmp_path / "settings.json").write_text(json.dumps(record))
    page = write_page(tmp_path, "page.html", omit=["self training"]).read_text()
    assert dict(re.findall("<dt>(.*)</dt><dd>(.*)</dd>", page)) == {
        "senses": "given in Python",
        "test frames": "from 5, one in 10",
        "transfer": "no",
        "seed": "0",
        "model": "shares (head: 0.1235), fast: yes",
    }


@pytest.mark.parametrize("job", ["classify", "detect"])
def test_a_report_holds_no_absolute_path(job, request, tmp_path_factory):
    page = (request.getfixturevalue(f"{job}_run") / "report.html").read_text()
    assert str(tmp_path_factory.getbasetemp().parent) not in page
