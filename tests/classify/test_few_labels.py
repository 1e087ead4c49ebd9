"""Learning from few labels, as users meet it: one photo a class, pools, mentors and suggestions."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dkt
from dkt.classify import mentor
from dkt.classify.encoders.base import find_encoder
from dkt.classify.features import labelled_sets
from dkt.classify.fitting import choose_shares
from dkt.classify.options import ClassifyOptions
from dkt.classify.suggest import Suggest, table_paths
from dkt.classify.train import Train
from dkt.learning.calibration import calibration_error
from tests.classify import zoo

NAMES = ["ant", "bee", "cat", "dog", "eel"]
CENTRES = np.random.default_rng(0).normal(size=(len(NAMES), 24))
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def clouds(counts, seed, noise=0.6, names=NAMES[:4]):
    labels = np.repeat(names, counts)
    centres = CENTRES[[NAMES.index(name) for name in labels]]
    return np.random.default_rng(seed).normal(centres, noise), labels


def accuracy(model, rows, labels, **options):
    return np.mean(model.predict(rows, **options)["class"] == labels)


def errors(results):
    rows = results.query("metric == 'top1-error' and variant == 'default'")
    return rows.set_index(["setting", "method"])["value"]


def paint(folder, count, seed, colours=COLOURS):
    random = np.random.default_rng(seed)
    for name in colours:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(COLOURS[name], 70, (3, 4, 3)).clip(0, 255).astype("u1")
            Image.fromarray(pixels).resize((40, 30)).save(folder / name / f"{seed}-{number}.png")
    return folder


@pytest.mark.parametrize("counts", [1, [1, 1, 3, 1000]])
def test_a_class_needs_one_example(tmp_path, counts):
    results = dkt.run_classify_study(clouds(counts, 1), tmp_path, test=clouds(20, 2))
    assert errors(results)["sharing", "default"] < 5


@pytest.mark.parametrize("options", [{}, {"training": zoo.QUICK}])
def test_every_label_trains_the_stored_model(tmp_path, options):
    looks, labels = np.random.default_rng(0).normal(size=(20, 256)), np.repeat(NAMES, 4)
    model = dkt.train_classifier((looks, labels), tmp_path / "model", **options)
    assert (
        accuracy(model, looks, labels) == accuracy(model, looks, labels, method="one-vs-all") == 1
    )


def test_a_plain_model_trains_no_transfer_yet_takes_new_classes(tmp_path):
    known = sorted(set(zoo.CLASSES) - set(zoo.UNSEEN))
    model = dkt.train_classifier(zoo.sample(10, 0, known), tmp_path / "model", training=zoo.QUICK)
    assert len(model.linear.weights) == len(known)
    rows, labels = zoo.sample(25, 1, zoo.UNSEEN)
    wider = model.with_new_classes(zoo.UNSEEN, zoo.KNOWLEDGE)
    assert accuracy(wider, rows, labels, only_classes=zoo.UNSEEN) > 0.85
    written = dkt.predict_classes(wider, rows, tmp_path / "a.csv", only_classes=zoo.UNSEEN)
    assert np.mean(written["class"] == labels) > 0.85


def test_one_example_a_class_and_knowledge_recognise_new_classes(tmp_path):
    known = sorted(set(zoo.CLASSES) - set(zoo.UNSEEN))
    options = {"new_classes": zoo.UNSEEN, "knowledge": zoo.KNOWLEDGE}
    model = dkt.train_classifier(zoo.sample(1, 0, known), tmp_path / "model", **options)
    assert model.new_classes == tuple(zoo.UNSEEN)
    assert accuracy(model, *zoo.sample(25, 1, zoo.UNSEEN), only_classes=zoo.UNSEEN) > 0.7


def test_a_pool_helps_and_its_copies_of_test_rows_are_left_out(tmp_path):
    test, pool = clouds(50, 2, noise=1.2), clouds(100, 3, noise=1.2)[0]
    pool = np.vstack([pool, test[0][:7]])
    results = dkt.run_classify_study(clouds(1, 1, noise=1.2), tmp_path, test=test, pool=pool)
    assert errors(results)["sharing", "default"] < errors(results)["sharing", "baseline"] - 3
    assert set(results["left-out"]) == {7}


@pytest.mark.parametrize("method", [None, "one-vs-all"])
def test_probabilities_are_calibrated(tmp_path, method):
    model = dkt.train_classifier(clouds(150, 1, noise=2.2), tmp_path / "model")
    rows, labels = clouds(500, 2, noise=2.2)
    answers = model.predict(rows, top=4, method=method)
    shares = answers.pivot(index="image", columns="class", values="probability").to_numpy()
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-4)
    assert calibration_error(shares, np.searchsorted(NAMES, labels)) < 0.08


def test_unknown_turns_strangers_away_with_three_examples_a_class(tmp_path):
    model = dkt.train_classifier(clouds(3, 1), tmp_path / "model")
    strangers = np.random.default_rng(5).normal(size=(200, 24)) * np.hypot(1, 0.6)
    assert accuracy(model, strangers, "unknown", unknown=0.8) > 0.6
    assert accuracy(model, *clouds(50, 2), unknown=0.8) > 0.9


@pytest.mark.parametrize("has_head", [True, False])
def test_a_few_examples_add_a_class_to_a_stored_model(tmp_path, monkeypatch, has_head):
    if not has_head:
        monkeypatch.setattr("dkt.classify.train.HEAD_VALUES", 0)
    model = dkt.train_classifier(clouds(40, 1), tmp_path / "model", training=zoo.QUICK)
    examples, test = {"eel": clouds(4, 2, names=["eel"])[0]}, clouds(30, 3, names=NAMES)
    wider = dkt.train_classifier(model.path, tmp_path / "wider", new_classes=examples)
    assert wider.predict(test[0]).equals(model.with_new_classes(examples).predict(test[0]))
    assert errors(dkt.evaluate_classifier(wider, test, tmp_path / "a.csv"))["sharing"].item() < 8
    with pytest.raises(dkt.InputError, match="has Cat already"):
        model.with_new_classes({"Cat": examples["eel"]})
    with pytest.raises(dkt.InputError, match="no usable photo of eel"):
        model.with_new_classes({"eel": np.empty((0, 24))})


def test_a_blend_needs_a_clear_gain_on_rows_that_did_not_choose_it():
    random, labels = np.random.default_rng(0), np.arange(600) % 4
    usual, other, noise = (
        random.normal(size=(3, 600, 4)) + [[[1]], [[1]], [[0]]] * np.eye(4)[labels]
    )
    assert choose_shares({"usual": usual, "noise": noise}, labels, np.arange(600), "usual") == {}
    shares = choose_shares({"usual": usual, "other": 10 * other}, labels, np.arange(600), "usual")
    assert shares == pytest.approx({"usual": 1, "other": 0.1}, rel=0.25)


def test_copies_of_a_few_rows_are_no_evidence_for_a_blend():
    kin = np.arange(400) // 40
    for seed in range(8):
        usual, noise = np.random.default_rng(seed).normal(size=(2, 10, 4))[:, kin]
        sources = {"usual": usual + np.eye(4)[kin % 4], "noise": noise}
        assert choose_shares(sources, kin % 4, kin, "usual") == {}


def test_an_image_may_have_several_labels(tmp_path):
    def mixtures(seed):
        has = np.random.default_rng(seed).random((200, 4)) < 0.4
        has = has[has.any(axis=1)]
        rows = np.random.default_rng(seed).normal(has @ CENTRES[:4], 0.3)
        return rows, np.array(["; ".join(np.array(NAMES[:4])[row]) for row in has])

    with pytest.raises(dkt.InputError, match="--multi-label"):
        dkt.train_classifier(mixtures(1), tmp_path / "model")
    results = dkt.run_classify_study(mixtures(1), tmp_path, multi_label=True)
    assert results.set_index("metric")["value"]["f1"] > 97
    model, (rows, labels) = dkt.load(tmp_path / "models/all-classes"), mixtures(2)
    assert model.classes == tuple(NAMES[:4])
    found = model.predict(rows).groupby("image")["class"].agg(lambda c: "; ".join(sorted(c)))
    exact = dkt.evaluate_classifier(model, (rows, labels), tmp_path / "a.csv").set_index("metric")
    assert 100 * np.mean(found == labels) == pytest.approx(exact["value"]["exact-match"], abs=1)
    assert exact["value"]["exact-match"] > 95


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,cat\nb.png,Dog;cat\nc.png,dog\nd.png,dog",
        "path,label\na.png,cat\nb.png,cat\nc.png,dog\nb.png,dog\nd.png,dog",
        "path,cat,dog\na.png,1,0\nb.png,1,1\nc.png,0,1\nd.png,0,1",
    ],
)
def test_a_table_gives_several_labels_only_when_told_to(tmp_path, text):
    for name in "abcd":
        (tmp_path / f"{name}.png").touch()
    (table := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(dkt.InputError, match="--multi-label"):
        dkt.read_set(table)
    rows = dkt.read_set(table, multi_label=True).rows
    assert [rows.classes[n].lower() for n in rows.labels] == ["cat", "cat ¦ dog", "dog", "dog"]


def test_from_a_pile_to_one_file(tiny_network, tmp_path):
    pile, work = paint(tmp_path / "pile", 8, 0), tmp_path / "work"
    table = dkt.suggest_labels(pile, work / "labels.csv", count=5, encoder=tiny_network)
    assert list(table) == ["path", "label", "guess", "probability", "reason"]
    table["label"] = table["path"].str.split("/").str[-2]
    table.loc[4, "label"] = ""
    table.to_csv(work / "labels.csv", index=False)
    with pytest.raises(dkt.InputError, match="--overwrite"):
        dkt.suggest_labels(pile, work / "labels.csv", count=5, encoder=tiny_network)

    model = dkt.train_classifier(work / "labels.csv", work / "m", pool=pile, encoder=tiny_network)
    assert not model.training.complete
    answers = dkt.predict_classes(model, pile, work / "answers.csv")
    assert np.mean(answers["class"] == answers["image"].str.split("/").str[0]) > 0.9

    more = dkt.suggest_labels(pile, work / "more.csv", count=30, model=model)
    assert not set(more["path"]) & set(table["path"][:4])
    assert np.mean(more["guess"] == more["path"].str.split("/").str[-2]) > 0.9
    dkt.suggest_labels(pile, work / "all.csv", count=3, model=model, labelled=work / "labels.csv")
    assert sorted(dkt.read_set(work / "all.csv").rows.labels >= 0) == [False] * 3 + [True] * 4

    import onnxruntime

    session = onnxruntime.InferenceSession(dkt.export_classifier(model, work / "m.onnx"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image = np.asarray(Image.open(pile / "red/0-0.png"))
    expected = model.predict(image, top=3).set_index("class")["probability"][classes]
    np.testing.assert_allclose(session.run(None, {"image": image})[0], expected, atol=1e-3)


def test_suggested_rows_of_an_array_are_labelled_by_their_numbers(tmp_path):
    (rows, labels), table = clouds(30, 1), tmp_path / "labels.csv"
    chosen = dkt.suggest_labels(rows, table, count=8)
    chosen.assign(label=labels[chosen["path"].astype(int)]).to_csv(table, index=False)
    model = dkt.train_classifier(dkt.read_set(rows, labels=table), tmp_path / "model", pool=rows)
    assert len(model.matrices.labelled) == 8
    assert accuracy(model, rows, labels) > 0.95


def test_a_model_on_sift_features_is_not_exported(photo_model, tmp_path):
    with pytest.raises(dkt.InputError, match="SIFT"):
        dkt.export_classifier(photo_model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_folder_of_examples_joins_a_set_or_a_model(tiny_network, tmp_path):
    old = paint(tmp_path / "old", 2, 0, ["red", "green"])
    new, inbox = paint(tmp_path / "new", 2, 1, ["blue"]), paint(tmp_path / "inbox", 3, 2)
    model = dkt.train_classifier(old, tmp_path / "a", encoder=tiny_network)
    joint = dkt.train_classifier(old, tmp_path / "b", new_classes=new, encoder=tiny_network)
    for each, more in (model, new), (model.with_new_classes(new), None), (joint, None):
        answers = dkt.predict_classes(each, inbox, tmp_path / "a.csv", new_classes=more)
        assert answers["class"].tolist() == answers["image"].str.split("/").str[0].tolist()


@pytest.fixture
def asked(tiny_network, monkeypatch):
    """Stand in for an image-text model with one that reads a colour's name; record its texts."""
    images, texts = find_encoder(tiny_network), {}

    def classes(names, descriptions):
        texts.update(descriptions)
        return images.encode([np.full((30, 40, 3), COLOURS[name], "u1") for name in names])

    stand_in = SimpleNamespace(images=images, scale=100.0, classes=classes)
    monkeypatch.setattr(mentor.TextMentor, "named", lambda name: stand_in)
    return texts


def test_names_alone_make_a_model(tiny_network, asked, tmp_path):
    pile, test = paint(tmp_path / "pile", 8, 0), paint(tmp_path / "test", 3, 1)
    shutil.move(pile / "red", pile / "misleading")
    (names := tmp_path / "names.csv").write_text('name,description\nred,"as blood"\ngreen,\nblue,')
    options = {"pool": pile, "mentor": "any", "mentor_images": 6, "encoder": tiny_network}
    results = dkt.run_classify_study(
        None, tmp_path / "run", test=test, new_classes=names, **options
    )
    assert errors(results)["zero-shot"][["default", "mentor"]].tolist() == [0, 0]
    assert set(results["setting"]) == {"zero-shot"}
    assert asked == {"red": "as blood", "green": "", "blue": ""}
    assert len(dkt.read_set(tmp_path / "run/work/mentor.zarr").rows) == 6


def test_names_and_examples_make_one_model(tiny_network, asked, tmp_path):
    few, pile = paint(tmp_path / "few", 2, 2, ["red"]), paint(tmp_path / "pile", 8, 0)
    options = {"pool": pile, "mentor": "any", "encoder": tiny_network}
    model = dkt.train_classifier(few, tmp_path / "model", new_classes=list(COLOURS), **options)
    found = errors(dkt.evaluate_classifier(model, paint(tmp_path / "t", 3, 1), tmp_path / "a.csv"))
    assert found["zero-shot", "default"] == found["generalized", "mentor"] == 0
    assert found["generalized", "default"] == 0
    assert found["generalized", "baseline"] == pytest.approx(200 / 3, abs=0.01)
    assert set(pd.read_csv(tmp_path / "a-by-class.csv").query("setting == 'sharing'")["class"]) == {
        "red"
    }


def test_a_tiny_pool_does_not_fit_the_encoder(tmp_path):
    units = np.append(1e4, np.ones(23))
    (rows, labels), (test, truth) = clouds(5, 1), clouds(20, 2)
    model = dkt.train_classifier((rows * units, labels), tmp_path / "m", pool=test[:1] * units)
    assert accuracy(model, test * units, truth) > 0.95


def test_a_pool_loses_withheld_and_validation_rows(tmp_path):
    train, val, others = clouds(3, 1), clouds(2, 2), clouds(1, 3)[0]
    sets = labelled_sets(train, val=val, pool=np.vstack([train[0], val[0], others]))
    step = Train.of(sets, tmp_path / "model", ClassifyOptions(), withhold=["ant"])
    pool = step._inputs().pool
    assert sorted(map(int, pool.names[pool.good])) == [*range(3, 12), *range(20, 24)]


def test_labels_of_an_array_are_carried_on_and_never_replaced(tmp_path):
    (rows, labels), table = clouds(10, 1), tmp_path / "labels.csv"
    chosen = dkt.suggest_labels(rows, table, count=4)
    chosen.assign(label=labels[chosen["path"].astype(int)]).to_csv(table, index=False)
    more = dkt.suggest_labels(rows, tmp_path / "more.csv", count=2, labelled=table)
    assert more["path"].is_unique
    assert set(more["path"][more["label"] != ""]) == set(chosen["path"])

    filled = table.read_bytes()
    (tmp_path / ".labels.csv.dkt").unlink()  # as a copy without hidden files would
    with pytest.raises(dkt.InputError, match="--overwrite"):
        dkt.suggest_labels(rows, table, count=4)
    with pytest.raises(dkt.InputError, match="holds the input"):
        dkt.suggest_labels(rows, table, count=4, labelled=table, overwrite=True)
    assert table.read_bytes() == filled


def test_several_labels_a_photo_are_carried_on(tmp_path):
    rows, table = clouds(10, 1)[0], tmp_path / "labels.csv"
    table.write_text("path,label\n0,ant\n10,bee\n20,ant|bee\n")
    dkt.suggest_labels(rows, tmp_path / "more.csv", count=2, labelled=table, multi_label=True)
    carried, given = (
        dkt.read_set(rows, labels=file, multi_label=True) for file in (tmp_path / "more.csv", table)
    )
    assert carried.classes == given.classes
    assert len(given.classes) == 3


def test_too_many_suggestions_are_refused_before_any_work(tmp_path):
    with pytest.raises(dkt.InputError, match="1 to 20,000"):
        dkt.suggest_labels(clouds(10, 1)[0], tmp_path / "labels.csv", count=20_001)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["pile", "pile/red.tar"])
def test_suggested_photos_in_tar_files_are_found_again(tmp_path, name):
    for folder in paint(tmp_path / "loose", 2, 0).iterdir():
        shutil.make_archive(tmp_path / "pile" / folder.name, "tar", folder)
    table = tmp_path / "labels.csv"
    step = Suggest(tmp_path / name, table, 2, ClassifyOptions())
    chosen = step.pool.rows.names[-2:]
    pd.DataFrame({"path": table_paths(step.pool, chosen, table), "label": NAMES[:2]}).to_csv(
        table, index=False
    )
    rows = dkt.read_set(tmp_path / name, labels=table).rows
    assert (rows.names.tolist(), rows.labels.tolist()) == (chosen.tolist(), [0, 1])
