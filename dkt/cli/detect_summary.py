"""What the commands of `dkt detect` print at their end: the verdict, and on request tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dkt.core.text import some
from dkt.report.verdict import Verdict, Word, free

if TYPE_CHECKING:
    import pandas as pd

    from dkt.detect.evaluation import Evaluation
    from dkt.detect.model import Detector
    from dkt.detect.train import Train

_HEADS = {"ap50": "AP at 0.5", "ap65": "at 0.65", "ap80": "at 0.8", "agreement50": "agreement"}
_PRETRAINED = "A pretrained network usually does better than HOG: --kind neural"


def print_study(run: Path, *, tables: bool = False, **files: Path) -> None:
    """Print a run's verdict, which names its report and any further `files`."""
    from dkt.report.detect_run import DetectRun
    from dkt.report.detect_verdict import study_verdict

    stored = DetectRun(run)
    verdict = study_verdict(stored)
    facts = {**verdict.facts, "Report": Path("report.html"), **files}
    print(replace(verdict, facts=facts).text(run))
    if tables:
        print()
        print_results(stored.table("results"))
        for label, rows in stored.table("conditions").groupby("class", sort=False):
            print(f"{label}: the three conditions")
            for row in rows.itertuples():
                print(f"  {row.condition}: {row.verdict}. {row.finding}")
    if "neural" not in stored.settings["kinds"] and (tables or "neural" not in verdict.command):
        print(f"{_PRETRAINED}, and --mentor owlvit for any class by name.")


def print_trained(detector: "Detector", step: "Train") -> None:
    """Print the verdict on a detector that was trained outside a study."""
    from dkt.core.errors import collecting_left_out
    from dkt.io.pictures import decode
    from dkt.report.detect_verdict import counted, inputs_of, rate, review_command
    from dkt.runtime.plan import seconds_of

    trainings = {label: detector.of_class(label).training for label in detector.labels}
    used, given = (
        sum(own[key] for own in trainings.values()) for key in ("boxes_used", "boxes_given")
    )
    trained = f"The {detector.kind} detector of {some(detector.labels)}"
    headline, facts = _held_out(trained, trainings)
    facts["Learnt from"] = f"{used:,} of {counted(given, 'box')}"
    pool = [picture for mentor in step.mentors for picture in mentor.found.pictures]
    pictures = pool or [p for labels in step.method.labels.values() for p in labels.pictures]
    with collecting_left_out():
        if (rgb := next((rgb for _, rgb, _ in decode(pictures)), None)) is not None:
            speed = rate(1000 * seconds_of(lambda: detector.detect(rgb)))
            size = f"{rgb.shape[1]} x {rgb.shape[0]}"
            facts["Speed"] = f"{speed} frames a second on one core, at {size}"
    facts["Model"], inputs, model = step.out, inputs_of(pictures), step.out
    advice = "Correct its boxes on some of the pool, and add those to your labels."
    command = review_command(inputs, detector.labels, model, Path(f"{model}-labels.json"))
    if not pool:
        advice = "See what it finds, here on the pictures that it learnt from."
        command = _drawing([model], inputs, model)
    print(Verdict(headline, facts, (), advice, command).text(Path()))
    if detector.kind != "neural":
        print(f"{_PRETRAINED}.")


def print_evaluation(
    evaluation: "Evaluation", detections: Sequence[str], out: Path, *, tables: bool
) -> None:
    """Print the verdict on `detections`, which are given as `dkt detect predict` takes them."""
    from dkt.report.detect_scores import ALL_CLASSES
    from dkt.report.detect_verdict import accuracy_of, inputs_of, mistakes_of, tested_on, weakest_of

    by_class, pictures = evaluation.scores.set_index("class"), evaluation.pictures
    total, cuts = by_class.loc[ALL_CLASSES], set(evaluation.thresholds.values())
    cut = f"a score of {min(cuts):.2g}" if len(cuts) == 1 else "each class's threshold"
    facts: dict[str, Word] = {
        "Tested on": tested_on(total, pictures, "test"),
        "Mistakes": f"{mistakes_of(total, len(pictures))}, from {cut} up",
        **weakest_of(by_class),
        "Results": out,
    }
    verdict = Verdict(f"The detections reach {accuracy_of(by_class)}.", facts)
    if Path(pictures[0].source).is_file():
        command = _drawing(detections, inputs_of(pictures), out.with_suffix(""))
        verdict = replace(verdict, advice="See where they go wrong.", command=command)
    print(verdict.text(Path()))
    if tables:
        print()
        print_results(evaluation.results)


def print_results(results: "pd.DataFrame") -> None:
    """Print each class's average precisions, and their means over several classes."""
    metrics = [metric for metric in _HEADS if metric in set(results["metric"])]
    sections = [
        (f"{label}: {rows['n'].iloc[0]:,} {rows['split'].iloc[0]} boxes", rows)
        for label, rows in results.groupby("class", sort=False)
    ]
    if len(sections) > 1:
        sections.append((f"mean of {len(sections)} classes", results))
    for title, rows in sections:
        print(f"{title:32}" + "".join(f"{_HEADS[metric]:>11}" for metric in metrics))
        for (method, variant), own in rows.groupby(["method", "variant"], sort=False):
            values = own.groupby("metric")["value"].mean().dropna()
            cells = (f"{values[metric]:.1f}" if metric in values else "" for metric in metrics)
            name = method if variant == "default" else f"{method}, {variant}"
            print(f"  {name:30}{''.join(f'{cell:>11}' for cell in cells)}".rstrip())
        print()


def _held_out(
    trained: str, trainings: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, Word]]:
    """Return what is known of a detector's accuracy from its own training."""
    aps = [ap for own in trainings.values() if (ap := own.get("held_out_ap")) is not None]
    if not aps:
        return f"{trained} is trained, but not measured: dkt detect run does both.", {}
    count = max(own["held_out"] for own in trainings.values())
    over = f", as the mean of {len(aps)} classes" if len(aps) > 1 else ""
    headline = (
        f"{trained} reaches about {sum(aps) / len(aps):.0f} AP on {count:,} held-out pictures"
    )
    against = "their training boxes. Where those are a mentor's, it is agreement with the mentor."
    return f"{headline}{over}.", {"Against": against}


def _drawing(model: Sequence[Word], inputs: Sequence[Word], stem: Path) -> list[Word]:
    outputs = "--out", free(Path(f"{stem}-found.csv")), "--draw", free(Path(f"{stem}-drawn"))
    return ["dkt", "detect", "predict", *model, *inputs, *outputs]
