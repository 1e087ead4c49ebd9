"""The verdict on a detector: how good it is, against what, how fast, and what to do next."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dkt.io.paths import is_url
from dkt.io.pictures import Picture
from dkt.report.detect_run import DetectRun
from dkt.report.detect_scores import ALL_CLASSES, beyond_noise
from dkt.report.runs import split_sentences
from dkt.report.verdict import Verdict, Word, near, short

_GOOD_ENOUGH = 90  # AP
_MOST_NAMED = 4  # classes or inputs in a command
_RIVALS = {"baseline": "the labels alone", "mentor": "the mentor"}


def study_verdict(run: DetectRun) -> Verdict:
    """Return the verdict on a run's apprentice."""
    total, pictures = run.apprentice.loc[ALL_CLASSES], run.store("truth").pictures
    where = "test" if run.table("results")["split"].iloc[0] == "test" else "held-out"
    facts: dict[str, Word] = {}
    if not total["boxes"]:
        truth = "hold no labelled box" if run.labelled else "get no box from the mentor"
        headline = f"The apprentice could not be measured: the {where} pictures {truth}."
    elif run.labelled:
        headline = f"The apprentice reaches {accuracy_of(run.apprentice)}."
        facts["Tested on"] = tested_on(total, pictures, where)
        facts["Against"] = "; ".join(_comparisons(run))
        facts["Mistakes"] = mistakes_of(total, len(pictures))
    else:
        headline = f"The apprentice agrees with its mentor to {accuracy_of(run.apprentice)}."
        facts["Against"] = (
            f"the mentor's {counted(total['boxes'], 'box')} on {_sized(pictures, where)}. "
            "With no labels, the mentor's own mistakes count as right."
        )
        facts["Differences"] = (
            f"it lacks {total['misses']:,} of those boxes, and has {total['false_alarms']:,} that "
            "the mentor lacks"
        )
    facts |= weakest_of(run.apprentice)
    facts["Speed"], facts["Model"] = _speed(run.table("speed")), Path("models/apprentice")
    stated = {label: fact for label, fact in facts.items() if fact}
    return Verdict(headline, stated, split_sentences(run.folder), *_next_step(run))


def accuracy_of(by_class: pd.DataFrame) -> str:
    """Return one model's AP in words, from its rows of a `score_table`, indexed by class."""
    total, names = by_class.loc[ALL_CLASSES], by_class.drop(ALL_CLASSES).query("boxes > 0").index
    figure = f"{total['ap']:.1f} AP on {short(names[0])}"
    if len(names) > 1:
        figure = f"{total['ap']:.1f} AP, as the mean of {len(names):,} classes"
    if math.isnan(total["margin"]):
        return f"{figure} (on too few pictures to say how sure that is)"
    return f"{figure} (95% interval: {interval(total['ap'], total['margin'])})"


def interval(ap: float, margin: float) -> str:
    """Return the ends of an interval of AP, rounded outwards."""
    return f"{math.floor(max(ap - margin, 0))} to {math.ceil(min(ap + margin, 100))}"


def mistakes_of(total: pd.Series, pictures: int) -> str:
    """Return the misses and false alarms of a row of a `score_table`."""
    misses, boxes, alarms = total["misses"], total["boxes"], total["false_alarms"]
    return (
        f"{misses:,.0f} missed ({misses / boxes:.0%}), and {counted(alarms, 'false alarm')} "
        f"({_rounded(alarms / pictures)} a picture)"
    )


def tested_on(total: pd.Series, pictures: Sequence[Picture], which: str) -> str:
    """Return the labels that a row of a `score_table` rests on."""
    return f"{counted(total['boxes'], 'labelled box')} on {_sized(pictures, which)}"


def weakest_of(by_class: pd.DataFrame) -> dict[str, str]:
    """Return the classes of lowest AP as a fact of a verdict, if there are several classes."""
    aps = by_class["ap"].drop(ALL_CLASSES).dropna()
    lowest = ", ".join(f"{short(label)} {ap:.1f}" for label, ap in aps.nsmallest(3).items())
    return {"Lowest AP": lowest} if len(aps) > 1 else {}


def counted(count: float, noun: str) -> str:
    """Return a number with its noun, such as ``1,200 boxes``."""
    return f"{count:,.0f} {noun}" + ("" if count == 1 else "es" if noun[-1] in "sx" else "s")


def rate(milliseconds: float) -> str:
    """Return how many frames that makes a second."""
    return _rounded(1000 / max(milliseconds, 0.01))


def inputs_of(pictures: Iterable[Picture]) -> list[Word]:
    """Return a few inputs for a command that hold pictures: their files, or their folders."""
    names = {picture.source: picture.name for picture in pictures}
    places = list(names)
    if len(places) > _MOST_NAMED:
        inside = ((s, n if s.endswith(f"/{n}") else s.rpartition("/")[2]) for s, n in names.items())
        places = list(dict.fromkeys(source.removesuffix(f"/{name}") for source, name in inside))
    return [place if is_url(place) else Path(place) for place in places[:_MOST_NAMED]]


def review_command(
    inputs: Sequence[Word], classes: Sequence[str], model: Path, out: Path
) -> list[Word]:
    """Return the command that corrects a model's boxes. A class left out would count as absent."""
    names = classes if len(classes) <= _MOST_NAMED else ["all"]
    named = (word for label in names for word in ("--class", label))
    return ["dkt", "detect", "review", *inputs, *named, "--model", model, "--out", out]


def _sized(pictures: Sequence[Picture], which: str) -> str:
    noun = "picture" if any(picture.frame is None for picture in pictures) else "frame"
    return counted(len(pictures), f"{which} {noun}")


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _rivals(run: DetectRun) -> dict[str, Any]:
    """Return the row over all classes of each model but the default, by its folder's name."""
    rows = run.scores[run.scores["class"] == ALL_CLASSES].itertuples()
    named = {r.method + ("" if r.variant == "default" else f"-{r.variant}"): r for r in rows}
    return {name: row for name, row in named.items() if name != "apprentice"}


def _comparisons(run: DetectRun) -> Iterable[str]:
    for name, row in _rivals(run).items():
        relation = "too few pictures to compare with"
        if sign := beyond_noise(row.lead, row.lead_margin):
            relation = f"{abs(row.lead):.1f} {'above' if sign > 0 else 'below'}"
        elif row.lead_margin >= 0:
            relation = "within the noise of"
        if name in _RIVALS or name.startswith("apprentice-"):
            rival = _RIVALS.get(name, f"--kind {row.variant}")
            yield f"{relation} {rival} ({row.ap:.1f})"


def _speed(speeds: pd.DataFrame) -> str:
    times, count = speeds.groupby("method")["milliseconds"].mean(), speeds["class"].nunique()
    words = f"{rate(times['apprentice'])} frames a second on one core"
    if count > 1:  # dkt 0.1 timed each class alone
        words += f", for {'all classes at once' if 'classes' in speeds else 'one class'}"
    return words + (f"; the mentor does {rate(times['mentor'])}" if "mentor" in times else "")


def _next_step(run: DetectRun) -> tuple[str, list[Word]]:
    """Choose one step. Only a difference beyond the noise may decide it."""
    total, added = run.apprentice.loc[ALL_CLASSES], run.store("added").pictures
    pool = [near(each, run.home) if isinstance(each, Path) else each for each in inputs_of(added)]
    ahead = {n: r for n, r in _rivals(run).items() if beyond_noise(r.lead, r.lead_margin) < 0}
    is_good = total["ap"] - total["margin"] >= _GOOD_ENOUGH

    def predict(name: str) -> list[Word]:
        return ["dkt", "detect", "predict", Path("models", name), *pool, "--out", Path("found.csv")]

    if own := [name for name in ahead if name != "mentor"]:
        best = max(own, key=lambda name: ahead[name].ap)
        return f"Use models/{best}, which is {-ahead[best].lead:.1f} AP better.", predict(best)
    if is_good and run.labelled:
        return "Use it, here on the pool.", predict("apprentice")
    typed = [word for word in run.arguments[2:] if word != "--overwrite"]
    if typed and total["boxes"] and not is_good and "neural" not in run.settings["kinds"]:
        why = "The mentor knows more than this kind of detector has learnt. " * ("mentor" in ahead)
        more = ["--kind", "neural"]
        more += [] if any(word.startswith("--kind") for word in typed) else ["--kind", "template"]
        more += [] if run.settings["mentors"] else ["--mentor", "owlvit"]
        advice = f"{why}Train a pretrained network beside it, which takes the hf extra."
        return advice, ["dkt", "detect", "run", *more, *typed]
    budget = run.settings.get("mentor images")
    if typed and "mentor" in ahead and isinstance(budget, int) and budget <= len(added):
        advice = f"The mentor knows more, but saw only {budget:,} pictures. Show it twice as many."
        return advice, ["dkt", "detect", "run", *typed, "--mentor-images", str(2 * budget)]
    classes = run.apprentice.index.drop(ALL_CLASSES).tolist()
    advice = "Correct its boxes on some frames, and add those to your labels."
    if not run.labelled:
        advice = "Only labels can tell how good it is. Check some frames, and give them as --test."
    return advice, review_command(pool, classes, Path("models/apprentice"), Path("labels.json"))
