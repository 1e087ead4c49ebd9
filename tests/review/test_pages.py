"""Both pages in a real browser."""

import errno
import os

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.browser import VIEWS
from tests.review.piles import CLASSES, HOSTILE, Tab, coco, pile, scenes, table

IS_CALM = """
return document.querySelector(".card, #stage img[src], #hint:not(:empty)")
    && !document.querySelector("[aria-busy=true], [data-state=saving]")
    && [...document.images].every(image => image.complete);
"""
CARDS = "return [...document.querySelectorAll('.card img')].map(image => image.alt)"
OUTSIDE = """
return [...document.querySelectorAll("button, dialog[open], .card, #stage")].filter(element => {
    const {left, right} = element.getBoundingClientRect();
    return left < 0 || right > innerWidth + 1;
}).map(element => element.outerHTML);
"""
MANY = [*HOSTILE, *(f"Sylvia species {number}" for number in range(295))]


class Page:
    """A review page, whose every step waits until it is calm again."""

    def __init__(self, browser, tab):
        self.browser, self.texts = browser, browser.texts
        browser.get(tab.url)
        self.settle()

    def until(self, condition):
        WebDriverWait(self.browser, 120, 0.05).until(lambda _: condition())

    def settle(self):
        self.until(lambda: self.browser.execute_script(IS_CALM))
        self.painted()

    def painted(self):
        """Wait for the next picture on the screen, before which the page adjusts its sizes."""
        self.browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")

    def do(self, actions):
        actions(ActionChains(self.browser, duration=0)).perform()
        self.settle()

    def press(self, *keys):
        self.do(lambda chain: chain.send_keys(*keys))

    def shifted(self, *keys):
        self.do(lambda c: c.pause(0.3).key_down(Keys.SHIFT).send_keys(*keys).key_up(Keys.SHIFT))

    def find(self, selector, number=0):
        return self.browser.find_elements("css selector", selector)[number]

    def click(self, selector, number=0):
        self.do(lambda chain: chain.click(self.find(selector, number)))

    def drag(self, start, end):
        """Drag between two pixels of a picture that is 160 wide."""
        left, top, width = self.browser.execute_script(
            "const {x, y, width} = stage.getBoundingClientRect(); return [x, y, width]"
        )
        chain = ActionChains(self.browser, duration=0)
        pointer = chain.w3c_actions.pointer_action
        for (x, y), then in (start, pointer.pointer_down), (end, pointer.pointer_up):
            pointer.move_to_location(left + x * width / 160, top + y * width / 160)
            then()
        chain.perform()
        self.settle()

    @property
    def names(self):
        return self.browser.execute_script(CARDS)

    def check_every_view(self):
        for view in VIEWS:
            self.browser.view(*view)
            self.painted()
            self.browser.check()
            assert self.browser.execute_script(OUTSIDE) == []
        assert not self.browser.find_elements("css selector", "img[onerror]")


def labels(tmp_path):
    rows = table(tmp_path / "labels.csv")
    return dict(zip(rows.index.str.removeprefix("pile/"), rows["label"], strict=True))


def test_photos_are_labelled_by_keyboard_alone(browser, serve, tmp_path):
    page = Page(browser, serve())
    first = page.names
    page.check_every_view()
    page.press(*(f"c{name[:3]}{Keys.ENTER}" for name in first))
    page.until(lambda: page.names != first)
    assert labels(tmp_path) == {name: name[:3] for name in first}
    page.settle()
    second = page.names
    assert page.texts(".card bdi") == [name[:3] for name in second]

    page.press("s", Keys.SPACE, Keys.RIGHT, Keys.SPACE, "c", "owl", Keys.ENTER)
    assert [labels(tmp_path)[name] for name in second[:3]] == ["", "owl", "owl"]
    page.press("r", "ow", Keys.ENTER, "eagle", Keys.ENTER)
    assert page.texts(".card bdi")[:3] == ["Skipped", "eagle", "eagle"]
    page.press("u")
    page.press("u")
    assert len(labels(tmp_path)) == 25
    page.press("m")
    assert page.texts("#title") == ["More like the first"]
    page.press("z")
    assert page.texts("#enlarged p") == [second[1]]
    page.press(Keys.ESCAPE)
    page.press(Keys.ESCAPE)
    assert page.names == second
    wrong = next(name for name in page.texts("#classes bdi") if name != second[1][:3])
    page.press(str(page.texts("#classes bdi").index(wrong) + 1))
    page.shifted(Keys.ENTER)
    page.until(lambda: page.names != second)
    decisions = table(tmp_path / "labels.csv")["dkt_decision"].value_counts().to_dict()
    assert decisions == {"chosen": 24, "accepted": 22, "corrected": 1, "skipped": 1}

    page.press("d")
    assert (page.names, page.texts(".card bdi")) == ([second[1]], [wrong])
    page.do(lambda chain: chain.pause(0.3).send_keys(Keys.ENTER))
    assert labels(tmp_path)[second[1]] == second[1][:3]
    browser.refresh()
    page.settle()
    page.press("u")
    assert labels(tmp_path)[second[1]] == wrong
    page.press("?")
    assert "Undo" in page.texts("#help dd")
    page.check_every_view()


def test_photos_are_labelled_by_mouse_among_300_classes(browser, serve, tmp_path):
    files = [f"<img src=x onerror=alert({n})>{'long' * 40}.png" for n in range(330)]
    store = pile(tmp_path, names=files)
    tab = serve(store)
    for start in range(0, 300, 100):
        cards = [
            {"id": n, "label": "", "guess": "", "reason": ""} for n in range(start, start + 100)
        ]
        tab.answer(cards, lambda card: MANY[card["id"]])
    page = Page(browser, tab)
    assert page.texts("#classes bdi") == MANY
    page.check_every_view()
    names, guess = page.names, page.texts(".card bdi")[5]
    page.click(".card img", 1)
    page.click(".card img", 3)
    page.click("#classes .name", 0)
    page.do(lambda chain: chain.pause(0.3))
    page.click(".card .answer", 5)
    page.click("footer button", 2)
    page.press("287 syl")
    assert page.texts("#matches bdi") == ["Sylvia species 287", "287 syl"]
    page.click("#matches li")
    given = [labels(tmp_path)[names[place]] for place in (1, 3, 5, 6)]
    assert given == [HOSTILE[0], HOSTILE[0], guess, "Sylvia species 287"]
    page.click("#classes .count", 0)
    assert (page.texts("#title"), len(page.names)) == ([HOSTILE[0]], 3)
    page.press("c")
    page.check_every_view()


def test_a_page_says_what_is_not_saved_and_what_another_tab_did(
    browser, serve, tmp_path, monkeypatch
):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    page = Page(browser, tab := serve())
    names = page.names
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        browser.press("c", "cat", Keys.ENTER, "c", "dog", Keys.ENTER)
        page.until(lambda: "No space left" in str(page.texts("#failure")))
        assert page.texts("#saved") + page.texts(".card bdi")[:1] == ["Not saved", "Saving…"]
    page.until(lambda: page.texts("#saved") == ["✓ Saved"])
    assert labels(tmp_path) == {names[0]: "cat", names[1]: "dog"}
    assert all("507" in error for error in browser.errors())

    other = Tab(tab.url)
    number = int(page.find(".card img", 2).get_attribute("src").rpartition("/")[2])
    other.answer([{"id": number, "label": "", "guess": "", "reason": ""}], CLASSES[0])
    other("rename", old="cat", new="lynx")
    page.press("1")
    assert "another label" in page.texts("#notice")[0]
    page.press("1")
    assert [labels(tmp_path)[name] for name in names[:4]] == ["lynx", "dog", "ant", "lynx"]
    browser.check()
    tab.page.close()
    browser.press("1")
    page.until(lambda: "does not answer" in str(page.texts("#failure")))
    browser.execute_script(
        "addEventListener('beforeunload', e => e.stopImmediatePropagation(), true)"
    )


def boxes(tmp_path):
    data = coco(tmp_path / "labels.json")
    names = {category["id"]: category["name"] for category in data["categories"]}
    return [(names[a["category_id"]], a["dkt_decision"], a["bbox"]) for a in data["annotations"]]


def test_frames_are_boxed_by_keyboard_alone(browser, serve, tmp_path):
    pool, guesses = scenes(tmp_path)
    page = Page(browser, serve(pool, "labels.json", classes="fox", model=guesses))
    assert len(page.texts(".box.guess")) == 2
    page.check_every_view()
    page.press("b", Keys.RIGHT, Keys.RIGHT, Keys.DOWN)
    page.shifted(Keys.LEFT)
    page.press("b", "x", "d", "c", "owl", Keys.ENTER)
    browser.refresh()
    page.settle()
    assert (sorted(page.texts(".box")), boxes(tmp_path)) == (["fox", "owl"], [])
    page.press(Keys.ENTER)
    moved, new = boxes(tmp_path)
    assert moved == ("fox", "corrected", [22, 31, 23, 24])
    assert new == ("owl", "drawn", pytest.approx([65, 45, 30, 30], abs=0.5))
    assert page.texts("#title") == ["Frame 2 of 4"]
    page.press("e")
    page.press("s")
    page.press("b", "a")
    page.press(Keys.ENTER)
    assert [box[1] for box in boxes(tmp_path)[2:]] == ["accepted"] * 2
    assert "No frame is left" in page.texts("#hint")[0]
    page.press("u")
    assert len(coco(tmp_path / "labels.json")["images"]) == 2
    page.press("p")
    assert page.texts("#status") == ["Skipped"]
    browser.check()


def test_frames_are_boxed_by_mouse_at_any_zoom_among_300_classes(browser, serve, tmp_path):
    pool = scenes(tmp_path, 1)[0]
    (pool / "0.png").rename(pool / f"<img src=x onerror=alert(1)>{'long' * 40}.png")
    page = Page(browser, serve(pool, "labels.json", classes=MANY))
    page.drag((50, 60), (10, 20))
    page.drag((30, 40), (40, 45))
    page.drag((60, 65), (70, 80))
    page.click("#classes .name", 4)
    page.press(Keys.ESCAPE, "+++")
    assert page.find("#stage").size["width"] > 2 * page.find("#viewport").size["width"]
    page.drag((75, 55), (90, 70))
    page.click("#classes .name", 0)
    page.click("footer .main")
    assert boxes(tmp_path) == [
        (HOSTILE[4], "drawn", pytest.approx([20, 25, 50, 55], abs=0.6)),
        (HOSTILE[0], "drawn", pytest.approx([75, 55, 15, 15], abs=0.2)),
    ]
    page.press("0")
    page.check_every_view()
