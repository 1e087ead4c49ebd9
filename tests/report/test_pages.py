import pandas as pd
import pytest

import dkt
from tests.classify import zoo


def shown(browser, run, selector):
    """Open a report, check that it stands alone and fits, and return some elements' texts."""
    browser.open_report(run)
    return browser.texts(selector)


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
