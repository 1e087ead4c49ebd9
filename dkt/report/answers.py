"""What a classification run answered for each test photo: its confusions, mistakes and doubts."""

import base64
import gzip
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from dkt.core.errors import InputError
from dkt.core.intervals import accuracy_interval
from dkt.io.images import find_images, read_image
from dkt.io.paths import FileRef
from dkt.report.page import BLUE, RED, chart, literal, without_folders
from dkt.report.runs import Run, choose, has_table, run_table
from dkt.report.tiles import resized
from dkt.report.verdict import short

IN_MATRIX = 12
"""The most classes that the chart of confusions has."""
_THRESHOLDS = 0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99
_FEWEST_ANSWERED = 10  # under this, a share that is right says nothing
_POINTS = 100
_THUMBNAIL = 128


def plot_confusions(run: Run, setting: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Count the test photos by true and given class, for the 12 classes most often confused."""
    return draw_confusions(read_answers(run, setting), readable_names(run), ax=ax)


def plot_answered(run: Run, setting: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot accuracy against the share of test photos that are answered, the surest first."""
    return draw_answered(read_answers(run, setting), ax=ax)


def read_answers(run: Run, setting: str | None = None) -> pd.DataFrame:
    """Return the answers in a setting, by default the first of those with the most photos."""
    table = run_table(run, "answers")
    settings = table.groupby("setting", sort=False).size().nlargest(len(table)).index
    table = table[table["setting"] == choose(setting, settings, "setting")]
    return table.assign(image=shown_names(table["image"]))


def shown_names(images: pd.Series) -> pd.Series:
    """Cut absolute paths down to the file, and its folder unless that is the same for all."""
    folders = {name.rpartition("/")[0] for name in images}
    kept = "[^/]+/" * (len(folders) > 1)
    return images.replace(f"^/.*?({kept}[^/]+)$", r"…/\1", regex=True).map(without_folders)


def readable_names(run: Run) -> dict[str, str]:
    """Return the usual word for each class that is named by an id."""
    if not has_table(run, "names"):
        return {}
    return run_table(run, "names").set_index("class")["name"].to_dict()


def confusions(answers: pd.DataFrame) -> pd.DataFrame:
    """Return the `count` of each mistake and its `share` of the true class, the commonest first."""
    pairs = answers[~answers["right"]].groupby(["label", "class"]).size().rename("count")
    pairs = pairs.sort_values(ascending=False, kind="stable").reset_index()
    return pairs.assign(
        share=100 * pairs["count"] / pairs["label"].map(answers["label"].value_counts())
    )


def answered(answers: pd.DataFrame, thresholds: Iterable[float] = _THRESHOLDS) -> pd.DataFrame:
    """Return in percent how many answers reach each threshold, and how many of those are right."""
    right, groups, sure = (answers[name].to_numpy() for name in ("right", "group", "probability"))
    rows = []
    for threshold in thresholds:
        if (kept := sure >= threshold).sum() >= min(_FEWEST_ANSWERED, len(answers)):
            shares = kept.mean(), right[kept].mean(), *accuracy_interval(right[kept], groups[kept])
            rows.append((threshold, *(100 * share for share in shares)))
    table = pd.DataFrame(rows, columns=["threshold", "answered", "accuracy", "low", "high"])
    return table.drop_duplicates("answered")


def draw_confusions(answers: pd.DataFrame, names: Mapping[str, str], *, ax: Axes | None) -> Axes:
    """See `plot_confusions`."""
    sizes = answers["label"].value_counts()
    classes = dict.fromkeys([*confusions(answers)[["label", "class"]].values.flat, *sizes.index])
    shown = sorted(list(classes)[:IN_MATRIX], key=lambda name: names.get(name, name))
    title = "Test photos" if len(shown) == len(classes) else "The most confused classes"
    ax = chart(ax, title, "Given class", "True class")
    within = answers[answers["label"].isin(shown) & answers["class"].isin(shown)]
    for (truth, given), count in within.groupby(["label", "class"]).size().items():
        x, y, alpha = shown.index(given), shown.index(truth), 0.6 * np.sqrt(count / sizes[truth])
        colour = BLUE if truth == given else RED
        ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, alpha=alpha))
        ax.text(x, y, str(count), ha="center", va="center", size=9 if count < 100 else 7)
    words = [literal(short(names.get(name, name), 16)) for name in shown]
    ax.set_xticks(range(len(shown)), words, size=9, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(shown)), words, size=9)
    ax.set(xlim=(-0.5, len(shown) - 0.5), ylim=(len(shown) - 0.5, -0.5))
    ax.grid(visible=False)
    return ax


def draw_answered(answers: pd.DataFrame, *, ax: Axes | None) -> Axes:
    """See `plot_answered`."""
    steps = np.quantile(answers["probability"], np.arange(_POINTS) / _POINTS, method="lower")
    curve = answered(answers, steps)
    ax = chart(ax, "Accuracy of the surest answers", "Photos answered (%)", "Right (%)")
    ax.fill_between(curve["answered"], curve["low"], curve["high"], color=BLUE, alpha=0.18, lw=0)
    ax.plot(curve["answered"], curve["accuracy"], color=BLUE, marker="o", markevery=[0])
    ax.set(
        xlim=(0, 102), ylim=(max(0, min(curve["low"].iloc[0], curve["accuracy"].min()) - 5), 101)
    )
    return ax


def packed(answers: pd.DataFrame, names: Mapping[str, str]) -> str:
    """Return the answers' columns for the page's script: JSON, through gzip and base 64."""
    codes, classes = pd.factorize(pd.concat([answers["label"], answers["class"]]))
    columns = {
        "classes": [names.get(name, name) for name in classes],
        "image": answers["image"].tolist(),
        "truth": codes[: len(answers)].tolist(),
        "given": codes[len(answers) :].tolist(),
        "probability": answers["probability"].round(3).tolist(),
    }
    return base64.b64encode(gzip.compress(json.dumps(columns).encode(), 6, mtime=0)).decode()


def thumbnails(files: Iterable[str]) -> dict[str, np.ndarray]:
    """Return a small picture of each of some files that can still be read."""
    wanted, found = set(files) - {""}, {}
    members = _tar_members(wanted)
    for file in wanted:
        with suppress(InputError):
            rgb = read_image(members.get(file, file), at_least=_THUMBNAIL)
            found[file] = resized(rgb, min(1, _THUMBNAIL / np.sqrt(rgb.size / 3)))
    return found


def _tar_members(images: Iterable[str]) -> dict[str, FileRef]:
    """Return the images that are named like ``class.tar/1.jpg``."""
    ends = ((image, image.lower().rfind(".tar/")) for image in images)
    members: dict[str, FileRef] = {}
    for archive in {image[: end + len(".tar")] for image, end in ends if end > 0}:
        with suppress(InputError):
            members |= {str(member): member for member in find_images(archive).values()}
    return members
