"""Pools to review, and a stand-in for the page."""

import json
import shutil

import numpy as np
import pandas as pd
import requests
import xarray as xr
from PIL import Image

from dkt.io.labels import list_rows
from dkt.store import features as stores
from tests.photos import scene, with_animal

CLASSES = "ant", "bee", "cat"
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    '=HYPERLINK("x"), "quoted"; too',
    "__proto__",
    "\N{RIGHT-TO-LEFT OVERRIDE}rtl ünï 猫",
    "W" * 250,
]


def write_store(path, folder, names, rows):
    """Store features as those of the photos in `folder`."""
    listed, size = list_rows(names, [""] * len(names)), stores.CHUNK_ROWS
    stores.begin_store(path, listed, {"features": slice(0, rows.shape[1])}, size, xr.Dataset())
    for index, start in enumerate(range(0, len(rows), size)):
        stores.write_chunk(path, index, rows[start : start + size])
    good, digests = np.ones(len(rows), bool), np.arange(len(rows), dtype=np.uint64)
    return stores.finish_store(path, good, digests, {"source": str(folder)})


def pile(home, each=30, *, noise=0.5, names=None, folder="pile", seed=0):
    """Return the store of photos such as ``pile/ant-3.png``, whose features tell their class."""
    names = names or [f"{name}-{number}.png" for number in range(each) for name in CLASSES]
    random, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(3, 20))
    (home / folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.fromarray(random.integers(0, 256, (6, 8, 3), "u1")).save(home / folder / name)
    rows = random.normal(centres[np.arange(len(names)) % 3], noise)
    shutil.rmtree(path := home / f"{folder}.zarr", ignore_errors=True)
    return write_store(path, home / folder, names, rows)


def truth(card):
    return card["name"].partition("-")[0]


def scenes(home, count=4):
    """Return photos of 160 x 120 pixels, and a file that guesses two boxes on each."""
    (home / "scenes").mkdir(parents=True)
    rows = ["image,label,x1,y1,x2,y2,score"]
    for number in range(count):
        with_animal(scene(number), 20, 30).save(home / "scenes" / f"{number}.png")
        rows += [f"scenes/{number}.png,fox,{box},0.99" for box in ("20,30,44,54", "100,60,140,100")]
    (home / "guesses.csv").write_text("\n".join(rows))
    return home / "scenes", home / "guesses.csv"


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False).set_index("path")


def coco(path):
    return json.loads(path.read_bytes())


class RefusedError(Exception):
    pass


class Tab:
    """Does to a page's server what the page does."""

    def __init__(self, url):
        self.url, self.origin, self.web = url, url.rsplit("/", 2)[0], requests.Session()
        self.web.trust_env = False

    def get(self, path, **options):
        return self.web.get(self.url + path, **options)

    def __call__(self, action, **details):
        headers = {"Origin": self.origin}
        response = self.web.post(f"{self.url}actions/{action}", json=details, headers=headers)
        if not response.ok:
            raise RefusedError(f"{response.status_code} {response.text}")
        self.summary = response.json()["summary"]
        return response.json()

    def answer(self, cards, answer=truth):
        give = answer if callable(answer) else lambda card: answer
        return self("label", cards=[card | {"answer": give(card)} for card in cards])

    def edit(self, frame, put=(), remove=(), status=None):
        changes = {"put": list(put), "remove": list(remove), "status": status}
        return self("edit", number=frame["id"], version=frame["version"], **changes)
