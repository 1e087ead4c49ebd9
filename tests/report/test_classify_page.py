"""The report of a classification run, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

import dkt
from dkt.io.tables import write_table
from dkt.report.classify import write_report
from dkt.report.runs import run_table
from tests.browser import VIEWS
from tests.classify import zoo

NAMES = {"a0": "=1+1", "a1": "$^$ 猫", "a3": "</script><script>alert(1)</script>", "b2": "../x"}
NAMES |= {"b0": "W" * 120, "c0": "007"}
UNSEEN = [NAMES["a3"], NAMES["b2"]]


@pytest.fixture(scope="module")
def hostile_run(tmp_path_factory):
    """A run on photos that are hard to tell apart, with names that no page would wish for."""
    home = tmp_path_factory.mktemp("hostile")
    for seed, part in enumerate(["train", "test"]):
        rows, labels = zoo.sample(10, seed, list(NAMES))
        files = sorted(zoo.save_as_images(home / part, rows, labels).glob("*/*"))
        labels = [NAMES[file.parent.name] for file in files]
        files = [
            f.rename(f.with_name(f'<img src=x onerror="a()">{"y" * 60}{f.name}')) for f in files
        ]
        if part == "train":  # names set the rows' order, and `home` differs from run to run
            files = [file.relative_to(home) for file in files]
        write_table(pd.DataFrame({"path": files, "label": labels}), home / f"{part}.csv")
    traits = zoo.TRAITS.rename(index=NAMES, columns=lambda name: f"<img src={name}>")
    dkt.run_classify_study(
        home / "train.csv",
        home / "run",
        test=home / "test.csv",
        withhold=UNSEEN,
        knowledge=dkt.Knowledge(attributes=traits, wordnet=zoo.WORDNET),
        training=zoo.QUICK,
        kind="bow",
    )
    return home / "run"


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    """A run on rows of 300 classes."""
    rng, labels = np.random.default_rng(0), np.arange(1200) % 300
    centres, names = rng.normal(size=(300, 16)), [f"species {label:03}" for label in labels]
    train, test = ((rng.normal(centres[labels], 0.7), names) for _ in range(2))
    run = tmp_path_factory.mktemp("wide")
    dkt.run_classify_study(train, run, test=test, training=zoo.QUICK)
    return run


def opened(browser, run):
    browser.open_report(run)
    WebDriverWait(browser, 60, 0.02).until(lambda _: browser.texts("#rows tr"))
    return run_table(run, "answers").query("setting == 'sharing'")


@pytest.mark.parametrize("name", ["classify_run", "hostile_run", "wide_run"])
def test_a_report_fits_every_screen_and_leads_with_the_verdict(browser, request, name):
    answers = opened(browser, request.getfixturevalue(name))
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    papers = set()
    for width, scheme in VIEWS:
        browser.view(width, scheme)
        browser.check()
        assert {"Top-1 error", "Probability", "Right"} <= set(browser.texts("th"))
        assert "default" in browser.texts("td code")
        papers.add(browser.find_element("tag name", "body").value_of_css_property("background"))
    assert len(papers) == 2
    share = 100 * answers["right"].mean()
    assert f"right on {share:.1f}% of {len(answers):,} test" in browser.texts("p")[0]
    assert browser.texts(".next pre")[0].startswith("dkt classify ")


def test_names_stay_text_and_lose_their_folders(browser, hostile_run):
    opened(browser, hostile_run)
    text = browser.texts("body")[0]
    assert all(name in text for name in (*NAMES.values(), "<img src=trait", "<img src=x"))
    assert hostile_run.parent.name not in text
    assert browser.texts("#rows td")[0].startswith("…/a0/<img")
    assert len(browser.find_elements("tag name", "script")) == 2


def test_every_mark_and_figure_agrees_with_predict(browser, hostile_run, tmp_path):
    def predicted(model, **options):
        test, out = hostile_run / "features/test.zarr", tmp_path / f"{model}{len(options)}.csv"
        table = dkt.predict_classes(hostile_run / "models" / model, test, out, **options)
        table = table.assign(truth=[NAMES[Path(image).parent.name] for image in table["image"]])
        table.index = [Path(image).name for image in table["image"]]
        return table.assign(right=table["class"] == table["truth"])

    def check_marks(section, expected):
        marks = set()
        for mark in "right", "wrong":
            for caption in browser.texts(f"{section} .{mark} figcaption"):
                answer, truth, file = caption.split("\n")
                row = expected.loc[Path(file).name]
                assert answer == f"{row['class']} {row['probability']:.2f}"
                assert (truth, mark == "right") == (f"true: {row['truth']}", row["right"])
                marks.add(mark)
        return marks

    opened(browser, hostile_run)
    known, among_all = predicted("all-classes"), predicted("zero-shot", new_classes=UNSEEN)
    assert check_marks("#mistakes + p + div", known) == {"wrong"}
    assert check_marks("#unseen ~ div", among_all) == {"right", "wrong"}

    alone = predicted("zero-shot", new_classes=UNSEEN, only_classes=UNSEEN)
    lines = dict(zip(browser.texts("#unseen ~ h3"), browser.texts(".recognised"), strict=False))
    for name in UNSEEN:
        wide, narrow = (100 * t["right"][t["truth"] == name].mean() for t in (among_all, alone))
        assert f"{wide:.0f}% are recognised among all classes, and {narrow:.0f}%" in lines[name]

    truth, given, count, _ = browser.texts("#pairs td")[:4]
    pairs = known[~known["right"]].value_counts(["truth", "class"])
    assert pairs[truth, given] == int(count) == pairs.max()
    for line in browser.texts("#thresholds tbody tr"):
        threshold, answered, right, _ = line.replace("none", "0").split("\t")
        kept = known[known["probability"] >= float(threshold)]
        assert (answered, right) == (f"{len(kept) / 60:.1%}", f"{kept['right'].mean():.1%}")


def test_the_keyboard_alone_finds_any_answer(browser, wide_run):
    answers = opened(browser, wide_run)
    assert browser.texts("#count") == ["1 to 15 of 1,200"]
    for _ in range(10):
        browser.press(Keys.TAB)
        if browser.switch_to.active_element.text == "Every answer":
            break
    browser.press(Keys.ENTER, Keys.TAB, Keys.TAB, Keys.SPACE, Keys.TAB, Keys.ARROW_DOWN)
    browser.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    wrong = answers[~answers["right"]].sort_values("probability", ascending=False)
    assert browser.texts("#count") == [f"16 to 30 of {len(wrong)}"]
    shown = list(map(float, browser.texts("#rows td:last-child")))
    assert shown == pytest.approx(wrong["probability"][15:30].tolist(), abs=6e-4)

    browser.find_element("id", "search").send_keys("SPECIES 29")
    rows = wrong[(wrong["label"] + wrong["class"]).str.contains("species 29")]
    assert browser.texts("#count")[0].endswith(f" of {len(rows)}")
    browser.check()


def test_the_table_of_methods_has_the_results_and_only_a_clear_gain_is_bold(
    browser, hostile_run, tmp_path
):
    stores = shutil.ignore_patterns("features", "work", "models")
    run = shutil.copytree(hostile_run, tmp_path / "run", ignore=stores)
    table = run_table(run, "accuracy").assign(difference="noise")
    table.loc[1, "difference"] = "better"
    write_table(table, run / "tables/accuracy.csv")
    opened(browser, write_report(run).parent)
    assert browser.texts(".best") == ["better"]
    cells = browser.texts("#sharing ~ .results td")
    assert (cells[0], cells[3].split()[0]) == ("default", f"{100 - table['accuracy'][0]:.1f}")
    assert "within noise" in cells


def test_a_run_with_several_labels_a_photo_has_a_report(browser, tmp_path):
    rng = np.random.default_rng(0)
    has = np.eye(3, dtype=bool)[np.arange(90) % 3] | (rng.random((90, 3)) < 0.3)
    labels = ["; ".join(np.array(["cat", "dog", "fox"])[row]) for row in has]
    results = dkt.run_classify_study((rng.normal(has, 0.4), labels), tmp_path, multi_label=True)
    opened(browser, tmp_path)
    exact = results.set_index("metric")["value"]["exact-match"]
    assert f"exactly the right labels to {exact:.1f}%" in browser.texts(".headline")[0]


def test_a_run_on_classes_without_labels_says_among_which_it_chose(browser, tmp_path):
    train, test = zoo.sample(4, 0, ["a0", "a1", "c0", "c2"]), zoo.sample(9, 1, ["a3", "c1"])
    options = {"knowledge": zoo.KNOWLEDGE, "training": zoo.QUICK, "new_classes": ["a3", "c1"]}
    dkt.run_classify_study(train, tmp_path, test=test, **options)
    opened(browser, tmp_path)
    assert "18 test photos of unseen classes, among those alone" in browser.texts(".headline")[0]
    assert all("the unseen classes alone" in line for line in browser.texts(".recognised"))


def test_a_run_that_kept_no_answers_has_a_report_with_no_mark(browser, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/runs-v1/classify", tmp_path / "run")
    for width, scheme in VIEWS[1:3]:
        browser.view(width, scheme)
        browser.open_report(write_report(run).parent)
    assert browser.texts(".headline") == ["The model is right on 96.9% of 64 test photos."]
    assert not browser.texts(".best, .right, .wrong")
    assert "among all classes" in browser.texts(".recognised")[0]
