"""The detection report, in a browser."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

import dkt
from dkt.report.detect import write_report
from tests.browser import VIEWS
from tests.layouts import SIGN
from tests.report import squares

HOSTILE = ["<script>alert(1)</script>", "x" * 200, "$^$ 猫", "../x", "\"');alert(1)//", "NA"]


@pytest.fixture(scope="module")
def many(labelled_squares, tmp_path_factory):
    names = [*HOSTILE, *(f"class {number}" for number in range(300 - len(HOSTILE)))]
    run = squares.with_classes(labelled_squares, tmp_path_factory.mktemp("many") / "run", names)
    write_report(run)
    return run


def choose(browser, selector, keys=False):
    """Click something that opens the viewer, or with `keys` reach it by Tab, and wait for that."""
    element = browser.find_element("css selector", selector)
    for _ in range(20 * keys):
        if browser.switch_to.active_element != element:
            browser.press(Keys.TAB)
    browser.press(Keys.ENTER) if keys else element.click()
    WebDriverWait(browser, 30, 0.02).until(lambda _: browser.texts("dialog[open]"))


def focused(browser):
    return browser.switch_to.active_element.text


@pytest.mark.parametrize(("width", "scheme"), VIEWS)
@pytest.mark.parametrize("name", ["labelled_squares", "unlabelled_squares", "many"])
def test_the_page_and_its_viewer_fit_and_stay_legible(browser, request, name, width, scheme):
    browser.view(width, scheme)
    browser.open_report(request.getfixturevalue(name))
    browser.execute_script("for (const each of document.querySelectorAll('details')) each.open = 1")
    browser.check()
    assert "frames a second" in browser.texts(".verdict")[0]
    assert browser.find_element("css selector", ".scenes img").size["width"] >= 340
    choose(browser, ".scenes button")
    assert browser.find_element("css selector", "#frame image").size["width"] >= 320
    browser.check()


def test_a_hog_run_has_the_verdict_first_and_then_the_papers_table(browser, detect_run):
    ap = pd.read_csv(detect_run / "results.csv").query("metric == 'ap50'")["value"]
    browser.open_report(detect_run)
    assert f"reaches {ap.iloc[-1]:.1f} AP" in browser.texts(".headline")[0]
    cells = browser.texts("#table-1 td")
    assert cells[:2] + cells[3:7] == [SIGN, "9", *(f"{value:.1f}" for value in ap)]
    least = {".words tr": 3, ".chart img": 3, ".templates img": 2, ".compared img": 8}
    assert all(len(browser.texts(selector)) >= count for selector, count in least.items())
    assert "self training" in browser.texts("dt")


def test_mistakes_are_counted_and_each_is_shown(browser, labelled_squares):
    browser.open_report(labelled_squares)
    added = pd.read_csv(labelled_squares / "tables/summary.csv")["added"].sum()
    assert browser.texts(".counts tr.mean td")[-3:] == ["32", "32", str(added)]
    assert browser.texts(".key")[0].split("\n") == ["right", "false alarm", "missed"]
    choose(browser, ".counts [data-list=missed]")
    assert len(browser.texts("#grid button")) == 16
    browser.find_element("css selector", "#grid button:last-child").click()
    assert browser.texts("#caption") == ["b.mp4, frame 60, at 0:06.0"]
    assert len(browser.find_elements("css selector", "#frame .box-false")) == 1


def test_every_mined_box_opens_in_its_frame_by_keyboard_alone(browser, labelled_squares):
    added = dkt.read_boxes(labelled_squares / "detections/added.zarr").of_class("red")
    last = added.boxes.sort_values("score", ascending=False, kind="stable").iloc[-1]
    frame = added.pictures[last["picture"]].frame
    browser.open_report(labelled_squares)
    choose(browser, ".counts [data-class='0'][data-list=mined]", keys=True)
    browser.press(Keys.ARROW_RIGHT)
    assert len(browser.texts("#grid button")) == 40 - 24
    browser.press(*[Keys.TAB] * 4, Keys.ENTER, *[Keys.ARROW_RIGHT] * 20)
    caption = f"pool.mp4, frame {frame}, at 0:{frame / 10:04.1f} · score {last['score']:.2f}"
    assert browser.texts("#caption") == [caption]
    box = browser.find_element("css selector", "#frame .chosen")
    assert [float(box.get_dom_attribute(name)) for name in "xy"] == [last["x1"], last["y1"]]
    file = browser.find_element("css selector", "#frame image").get_dom_attribute("href")
    found = squares.find_squares(np.asarray(Image.open(labelled_squares / file)))[0][0]
    np.testing.assert_allclose(found, last[["x1", "y1", "x2", "y2"]].astype(float), atol=2)
    browser.press(Keys.ESCAPE)
    assert focused(browser).startswith("no. 40")
    browser.press(Keys.ESCAPE)
    assert (browser.texts("dialog"), focused(browser)) == ([], "40")
    browser.check()


def test_without_labels_nothing_is_called_right_or_false(browser, unlabelled_squares):
    browser.open_report(unlabelled_squares)
    key = ["apprentice and mentor agree", "apprentice only", "mentor only"]
    assert browser.texts(".key")[0].split("\n") == key
    assert not any(word in browser.texts(".scenes")[0] for word in ("right", "false", "missed"))
    assert not {"self training", "pool frames"} & set(browser.texts("dt"))


def test_a_network_has_a_learning_curve_and_no_templates(browser, unlabelled_squares):
    browser.open_report(unlabelled_squares)
    assert browser.texts("#training + .chart") and not browser.texts(".templates")
    loss, held_out = (ax.lines[0] for ax in dkt.plot_training(unlabelled_squares).figure.axes)
    assert loss.get_ydata().tolist() == [row["loss"] for row in squares.CURVE]
    assert held_out.get_xydata().tolist() == [[2, 40], [4, 80]]


def test_only_a_gain_beyond_the_noise_is_marked(browser, labelled_squares, tmp_path):
    browser.open_report(labelled_squares)
    assert len(browser.texts("#table-1 .yes")) == 3
    browser.open_report(squares.study(tmp_path, ["red"], baseline=19))
    assert browser.texts("#table-1 td")[-1].startswith("+0.0")
    assert not browser.texts(".yes, .no, .best")


def test_300_classes_make_a_small_page_on_which_names_stay_text(browser, many):
    assert (many / "report.html").stat().st_size < 4e6
    browser.open_report(many)
    names = browser.texts(".counts td:first-child")
    assert (names[: len(HOSTILE)], len(names)) == (HOSTILE, 301)
    for number, name in (0, HOSTILE[0]), (4, HOSTILE[4]), (299, names[299]):
        choose(browser, f".counts [data-class='{number}'][data-list=mined]")
        assert browser.texts("#title") == [f"{name}: mined"]
        browser.press(Keys.ESCAPE)
    browser.check()


def test_a_page_that_was_copied_alone_says_what_it_lacks(browser, labelled_squares, tmp_path):
    shutil.copy(labelled_squares / "report.html", tmp_path)
    browser.open_report(tmp_path)
    assert len(browser.texts(".small img")) == 48
    choose(browser, ".small button")
    assert "report-files, which is not beside this page" in browser.texts("dialog")[0]
    assert "class-" in browser.errors()[0]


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
    browser.open_report(run)
    assert bool(browser.texts(".small img")) == found
    assert browser.texts(".compared img")
