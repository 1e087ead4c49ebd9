"""Labelling photos: what is offered, what is written, and the tables that users bring."""

import shutil

import numpy as np
import pytest

import dkt
from dkt.learning.calibration import softmax
from dkt.learning.rows import Rows
from dkt.review.classify import SPOT_CHECK
from dkt.review.guesses import Guesser
from tests.classify.test_few_labels import paint
from tests.review.piles import CLASSES, HOSTILE, RefusedError, Tab, pile, table, truth, write_store


def as_trained(*source, **options):
    found = dkt.read_set(*source, **options)
    pairs = zip(found.refs, found.rows.labels, strict=True)
    return {file.rpartition("/")[2]: found.classes[label] for file, label in pairs if label >= 0}


def test_guesses_follow_the_labels_and_each_decision_is_recorded(serve, tmp_path):
    tab = serve()
    first = tab("batch")["cards"]
    assert {card["guess"] for card in first} == {""}
    assert set(map(truth, first)) == set(CLASSES)
    planned = tab("plan", shown=[card["id"] for card in first])["planned"]
    tab.answer(first)
    cards = tab("batch", planned=planned)["cards"]
    assert {card["id"] for card in cards if card["reason"] != SPOT_CHECK} < dict(planned).keys()
    assert [card["guess"] for card in cards] == list(map(truth, cards))
    assert not {card["id"] for card in cards} & {card["id"] for card in first}
    for card, answer in zip(cards, [cards[0]["guess"], "Dog", ""], strict=False):
        tab.answer([card], answer)
    rows = table(tmp_path / "labels.csv")
    assert rows["dkt_decision"].tolist() == [*["chosen"] * 24, "accepted", "corrected", "skipped"]
    assert rows["label"].tolist()[-3:] == [cards[0]["guess"], "Dog", ""]
    assert tab.summary["progress"] == "26 labelled, 63 to go"
    assert [card["id"] for card in tab("of_class", name="")["cards"]] == [cards[2]["id"]]

    assert tab("doubts")["cards"] == []
    wrong = tab.answer(cards[3:4], "cat" if cards[3]["guess"] != "cat" else "ant")["cards"]
    (doubt,) = tab("doubts")["cards"]
    assert (doubt["id"], doubt["guess"]) == (wrong[0]["id"], truth(doubt))
    tab.answer([doubt], "")
    assert tab("doubts")["cards"] == []
    example, *alike = tab("alike", photo=cards[-1]["id"])["cards"]
    assert {truth(card) for card in alike[:10]} == {truth(example)}


def test_the_accuracy_is_of_guesses_made_before_random_photos_were_learnt(serve, tmp_path):
    store, checks = pile(tmp_path, 80, noise=3), []
    tab = serve(store)
    for _ in range(7):
        cards = tab("batch")["cards"]
        drawn = [card for card in cards if card["reason"] == SPOT_CHECK]
        again = [card["id"] for card in tab("batch")["cards"] if card["reason"] == SPOT_CHECK]
        assert {card["id"] for card in drawn} == set(again)
        assert ("not yet" in tab.summary["accuracy"][0]) == (len(checks) < 10)
        tab.answer(cards)
        checks += [card["guess"] == truth(card) for card in drawn]
    assert len(checks) == 30 and 0.4 < np.mean(checks) < 1
    figure, how_sure = accuracy = tab.summary["accuracy"]
    assert figure.startswith(f"{np.mean(checks):.0%}")
    assert "95% interval" in how_sure and "last 30 photos" in how_sure
    tab("rename", old="ant", new="emmet")
    assert serve(store)("look")["summary"]["accuracy"] == accuracy


def test_two_tabs_lose_nothing_to_each_other(serve, tmp_path):
    one = serve()
    other, cards, out = Tab(one.url), one("batch")["cards"], tmp_path / "labels.csv"
    first = one.answer(cards[:2], "cat")
    assert other.answer(cards[1:3], "dog")["clashes"] == 1
    rename = one("rename", old="dog", new="hound")
    other.answer(cards[3:4], "dog")
    other.answer(first["cards"][:1], "CAT.")
    assert table(out)["label"].tolist() == ["cat", "cat", "hound", "hound"]
    one("undo", change=first["change"])  # but for the label that was confirmed since
    assert table(out)["label"].tolist() == ["cat", "hound", "hound"]
    merge = one("rename", old="cat", new="Hound")
    assert one.summary["classes"] == [["hound", 3]]
    one("undo", change=merge["change"])
    one("undo", change=rename["change"])
    assert table(out)["label"].tolist()[:2] == ["cat", "dog"]


def test_classes_and_undoing_outlast_the_server(serve, tmp_path):
    tab = serve()
    change = tab.answer(tab("batch")["cards"][:1], "owl")["change"]
    tab("add_class", name="  barn  owl ")
    tab = serve()
    tab("undo", change=change)
    assert tab.summary["classes"] == [["barn owl", 0]]
    assert table(tmp_path / "labels.csv").empty


def test_names_stay_text_and_reach_training_as_they_were_given(serve, tmp_path):
    files = ["=1+1.png", "# a.png", 'b;"c",d.png', "<b>.png", "-é.png", " a  b.png"]
    tab = serve(pile(tmp_path, names=files), "pile/labels.csv")
    cards = tab("batch")["cards"]
    given = dict(zip(files, [*HOSTILE, "007"], strict=True))
    tab.answer(cards, lambda card: given[card["name"]])
    assert as_trained(out := tmp_path / "pile/labels.csv") == given
    assert not any(cell[:1] in "=+-@" for cell in table(out).reset_index().to_numpy().flat if cell)
    for name in "unknown", "NA", "None", " ", "007|__proto__", "x" * 301:
        with pytest.raises(RefusedError, match=r"^422"):
            tab("add_class", name=name)


SAVED = {
    "plain": b"path,label\npile/ant-0.png,ant\npile/bee-0.png,Bee",
    "excel": "Survey 2024;;\r\n\r\nFile;Species;Länge\r\npile/ant-0.png;ant;1,5\r\n"
    'pile\\bee-0.png;Bee;"2,5\r\nor so"\r\n;;\r\n'.encode("cp1252"),
    "unicode": "LABEL\tPATH\nant\t./pile/ant-0.png\nBee\tpile/bee-0.png\n".encode("utf-16"),
    "marked": b'\xef\xbb\xbfsep=|\npath|label|guess\n# it\'s "new"\npile/ant-0.png|ant\n'
    b"pile/bee-0.png|Bee|x\npile/cat-0.png|?|\n",
    "headerless": b"pile/ant-0.png,ant\npile/bee-0.png,Bee\n",
    "folders": b"folder,file,class\npile,ant-0.png,ant\npile,bee-0.png,Bee\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_is_continued_in_its_own_style(serve, tmp_path, form):
    (out := tmp_path / "labels.csv").write_bytes(SAVED[form])
    tab = serve()
    cards = [card for card in tab("batch")["cards"] if card["name"] != "cat-0.png"][:2]
    assert (tab.summary["progress"], out.read_bytes()) == ("2 labelled, 88 to go", SAVED[form])
    tab.answer(cards, "bee")
    new = {card["name"]: "Bee" for card in cards}
    assert as_trained(out) == {"ant-0.png": "ant", "bee-0.png": "Bee"} | new
    encoding = {"excel": "cp1252", "unicode": "utf-16"}.get(form, "utf-8")
    text = out.read_bytes().decode(encoding)
    assert all(line in text for line in SAVED[form].decode(encoding).splitlines())
    assert ("\r\n" in text) == (form == "excel")
    assert serve()("look")["summary"]["classes"] == [["ant", 1], ["Bee", 3]]


@pytest.mark.parametrize("content", ["", "path,label\n", "path\npile/cat-7.png\n"])
def test_a_table_without_labels_is_begun(serve, tmp_path, content):
    (out := tmp_path / "labels.csv").write_text(content)
    tab = serve()
    card = tab("batch")["cards"][0]
    assert card["name"] == "cat-7.png" or "cat-7" not in content
    tab.answer([card])
    assert table(out)["label"].to_dict() == {f"pile/{card['name']}": truth(card)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,ant,bee\npile/ant-0.png,1,0\npile/bee-0.png,0,1\n", "one-hot"),
        ("path,label\na.png,ant\nb.png,bee\nc.png,ant;bee\n", "gives each photo one"),
        ('path,label\na.png,"ant\n', "quotation marks"),
        ("path label\na.png ant\nb.png bee\n", "spaces"),
    ],
)
def test_a_table_that_cannot_be_continued_is_left_alone(serve, tmp_path, content, cause):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(dkt.InputError, match=cause):
        serve()
    assert (tmp_path / "labels.csv").read_text() == content


@pytest.mark.parametrize(
    "content",
    [
        "image,label\nANT-0.PNG,ant\nbee-0,bee\n",
        "folder,file,label\nD:/pile,ant-0.png,ant\nD:/pile,bee-0.png,bee\n",
    ],
)
def test_a_table_that_needs_its_pool_keeps_its_paths(serve, tmp_path, content):
    (out := tmp_path / "labels.csv").write_text(content)
    tab = serve()
    tab.answer(tab("batch")["cards"][:2])
    assert "pile/" not in out.read_text()
    assert len(as_trained(tmp_path / "pile", labels=out)) == 4
    assert "--labels" in serve().page._session.verdict().command


def test_a_spreadsheets_older_copy_keeps_its_edits_and_takes_no_label(serve, tmp_path):
    store, out = pile(tmp_path), tmp_path / "labels.csv"
    tab = serve(store)
    cards = tab("batch")["cards"]
    tab.answer(cards[:2], "cat")
    opened = table(out).assign(note="seen", label=["lynx", "cat"])
    tab.answer(cards[2:5], "dog")
    opened.to_csv(out, sep=";")
    assert "3 of the pictures" in tab("look")["summary"]["notices"][-1]
    assert sorted(as_trained(out).values()) == ["cat", "dog", "dog", "dog", "lynx"]
    assert out.read_text().count("seen") == 2

    whole = out.read_bytes()
    out.write_text('path,label\n"half')
    with pytest.raises(RefusedError, match=r"^507 Another program"):
        tab.answer(cards[5:6])
    assert out.read_text() == 'path,label\n"half'
    out.unlink()
    tab("look")
    assert out.read_bytes() == whole

    tab.page.close()
    opened.to_csv(out)
    tab = serve(store)
    assert (tab("look")["summary"]["missing"], len(table(out))) == (3, 2)
    tab("settle_missing", put_back=True)
    assert (tab.summary["missing"], len(table(out))) == (0, 5)
    tab.page.close()
    opened.to_csv(out)
    serve(store)("settle_missing", put_back=False)
    assert (serve(store)("look")["summary"]["missing"], len(table(out))) == (0, 2)


def test_a_pool_may_move_and_grow_but_namesakes_are_other_photos(serve, tmp_path):
    tab, out = serve(), tmp_path / "labels.csv"
    tab.answer(tab("batch")["cards"][:3])
    given = as_trained(out)
    shutil.rmtree(tmp_path / "pile")
    summary = serve(pile(tmp_path, folder="other", seed=1))("look")["summary"]
    assert summary["progress"] == "3 labelled, 90 to go"
    assert "name no photo" in summary["notices"][0]
    summary = serve(pile(tmp_path, 40, folder="moved"))("look")["summary"]
    assert (summary["progress"], summary["missing"]) == ("3 labelled, 117 to go", 0)
    assert table(out).index.tolist() == [f"moved/{name}" for name in table(out).index.str[6:]]
    assert as_trained(out) == given


def test_the_loop_of_review_and_training(serve, tmp_path, tiny_network):
    pool, earlier = paint(tmp_path / "pool", 12, 0), paint(tmp_path / "earlier", 2, 1)
    (earlier / "green").rename(earlier / "unknown")  # which in a table means no label
    tab = serve(pool, labelled=earlier, encoder=tiny_network)
    cards = tab("batch")["cards"]
    assert all(card["guess"] for card in cards)
    assert tab.get("pictures/small/36").status_code == 404  # labelled, but not of the pool
    tab.answer(cards[:9], lambda card: card["name"].partition("/")[0])
    model = dkt.train_classifier(tmp_path / "labels.csv", tmp_path / "model", encoder=tiny_network)
    assert len(model.matrices.labelled) == 15

    tab = serve(pool, "more.csv", model=model)
    cards = tab("batch")["cards"]
    assert tab.summary["progress"] == "0 labelled, 27 to go"
    answers = model.predict([pool / card["name"] for card in cards])
    assert [card["guess"] for card in cards] == answers["class"].tolist()
    tab("rename", old="red", new="rose")
    again = tab("batch")["cards"]
    assert "rose" in {card["guess"] for card in again}
    tab.answer(again, lambda card: card["guess"])
    assert "lacks 15 of the photos" in tab.page._session.verdict().notes[0]
    assert not serve(pool, model=model).page._session.verdict().notes


def test_a_models_guesses_give_way_to_labels_of_a_new_class():
    classes = np.arange(300) % 3
    centres = np.random.default_rng(0).normal(size=(3, 20))
    rows = np.random.default_rng(1).normal(centres[classes], 0.5).astype("f4")
    guesser = Guesser([Rows(rows)], lambda rows: softmax(rows @ centres[:2].T), 0)
    labels, places = np.full(300, -1), np.arange(300)
    assert set(guesser.fit(labels, 3, np.arange(2))(places).argmax(axis=1)) == {0, 1}
    labels[[2, 5, 8]] = 2
    assert np.mean(guesser.fit(labels, 3, np.arange(2))(places).argmax(axis=1) == classes) > 0.95


@pytest.mark.parametrize("count", [1, 8])
def test_a_pool_of_copies_is_labelled_to_its_end(serve, tmp_path, count):
    names = pile(tmp_path, names=[f"{number}.png" for number in range(count)]).names
    tab = serve(write_store(tmp_path / "same.zarr", tmp_path / "pile", names, np.ones((count, 20))))
    for number in range(count):
        cards = tab("batch")["cards"]
        assert len(cards) == count - number
        assert len(tab("alike", photo=cards[0]["id"])["cards"]) == len(cards)
        tab.answer(cards[:1], "ab"[number % 2])
    assert tab("batch")["cards"] == tab("plan", shown=[])["planned"] == tab("doubts")["cards"] == []


def test_a_table_of_suggestions_is_taken_up(serve, tmp_path):
    store, out = pile(tmp_path), tmp_path / "labels.csv"
    suggested = dkt.suggest_labels(store, out, count=24)
    tab = serve(store)
    tab.answer(tab("batch")["cards"])
    assert table(out)["reason"].to_dict() == dict(suggested[["path", "reason"]].to_numpy())
    assert len(as_trained(out)) == 24


def test_a_pool_without_photos_is_refused(tmp_path):
    with pytest.raises(dkt.InputError, match="no photos to show"):
        dkt.review_labels(np.eye(3), tmp_path / "labels.csv")


def test_no_other_command_replaces_the_labels(serve, tmp_path):
    store, out = pile(tmp_path), tmp_path / "labels.csv"
    tab = serve(store)
    tab.answer(tab("batch")["cards"])
    tab.page.close()
    with pytest.raises(dkt.InputError, match="did not write it"):
        dkt.suggest_labels(store, out, count=3)
    assert len(as_trained(out)) == 24
