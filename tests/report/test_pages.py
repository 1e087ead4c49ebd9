import shutil

import pandas as pd
import pytest

import dkt
from dkt.report.detect import write_report
from tests.classify import zoo
from tests.layouts import SIGN


def shown(browser, run, selector):
    """Open a report, check that it stands alone and fits, and return some elements' texts."""
    browser.open_report(run)
    return browser.texts(selector)


def test_the_detect_report_has_table_1_and_every_section(browser, detect_run):
    ap = pd.read_csv(detect_run / "results.csv").query("metric == 'ap50'")["value"]
    cells = shown(browser, detect_run, "#results ~ .scroll td")
    assert cells[:2] + cells[3:7] == [SIGN, "9", *(f"{value:.1f}" for value in ap)]
    assert len(shown(browser, detect_run, ".words tr")) == 3
    assert shown(browser, detect_run, ".verdict b") == [f"{ap.iloc[-1]:.1f} AP"]
    for selector, least in (
        (".chart img", 3),
        (".templates img", 2),
        (".small img", 2),
        (".scenes img", 8),
    ):
        assert len(shown(browser, detect_run, selector)) >= least


def test_the_classify_report_has_the_papers_tables_and_each_unseen_class(browser, classify_run):
    values = pd.read_csv(classify_run / "results.csv").query(
        "setting == 'sharing' and method == 'one-vs-all' and split == 'test'"
    )
    values = values.query("variant == 'default'").set_index("metric")["value"]
    cell = f"{values['top1-error']:.1f} ({values['top1-hierarchical']:.2f})"
    assert shown(browser, classify_run, "#sharing ~ .row td")[2] == cell
    headings = shown(browser, classify_run, "#unseen ~ h3")
    assert {heading.split(" n0")[0] for heading in headings} == {"lemon", "German shepherd"}
    assert len(shown(browser, classify_run, ".small img")) == 16
    assert "Hierarchy" in shown(browser, classify_run, "#unseen ~ dl dt")


@pytest.mark.parametrize("job", ["classify", "detect"])
def test_a_report_holds_no_absolute_path(job, request, tmp_path_factory):
    page = (request.getfixturevalue(f"{job}_run") / "report.html").read_text()
    assert str(tmp_path_factory.getbasetemp().parent) not in page


def test_names_of_classes_and_traits_stay_text(browser, tmp_path):
    names = {"a0": "=1+1", "a1": "$^$ 猫", "a3": "<script>alert(1)</script>", "b2": "../x"}
    traits = zoo.TRAITS.rename(index=names, columns=lambda name: f"<img src={name}>")
    features, labels = zoo.sample(15, 0)
    dkt.run_classify_study(
        (features, [names.get(label, label) for label in labels]),
        tmp_path,
        withhold=[names["a3"], names["b2"]],
        knowledge=dkt.Knowledge(attributes=traits, wordnet=zoo.WORDNET),
        training=zoo.QUICK,
    )
    text = " ".join(shown(browser, tmp_path, "#unseen ~ *"))
    assert all(name in text for name in (names["a3"], names["b2"], "<img src=trait"))


@pytest.mark.parametrize(("place", "found"), [("elsewhere", False), ("pool", True)])
def test_a_report_can_be_made_when_the_pictures_have_moved(
    browser, detect_run, tmp_path, place, found
):
    run = shutil.copytree(detect_run, tmp_path / "run", ignore=shutil.ignore_patterns("work"))
    pool = detect_run.parent / "pool"
    away = pool.rename(tmp_path / place)
    try:
        write_report(run)
    finally:
        away.rename(pool)
    assert bool(shown(browser, run, ".small img")) == found
    assert shown(browser, run, ".scenes img")
