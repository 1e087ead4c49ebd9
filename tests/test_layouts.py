import csv

import pandas as pd

import dkt
from tests.layouts import SIGN, UNSEEN, WNIDS, ilsvrc_run, voc_run


def test_classify_runs_on_ilsvrc2010_as_distributed(tmp_path_factory, two_workers):
    run = ilsvrc_run(tmp_path_factory.getbasetemp(), two_workers)
    results = pd.read_csv(run / "results.csv").query("variant == 'default'")
    results = results.set_index(["split", "setting", "method", "metric"]).sort_index()
    for split in "val", "test":
        shared = results.loc[split, "sharing", "one-vs-all", "top1-error"]
        assert (shared["value"] < 20, shared["n"]) == (True, 24)
        unseen = results.loc[split, "zero-shot", "all-nodes", "top1-error"]
        assert (unseen["value"] < 30, unseen["n"]) == (True, 8)
    assert set(dkt.load(run / "models/all-classes").classes) == set(WNIDS)
    assert set(pd.read_csv(run / "tables/ranked.csv")["class"]) == set(UNSEEN)


def test_detect_runs_on_voc2007_as_distributed(tmp_path_factory, two_workers):
    run = voc_run(tmp_path_factory.getbasetemp(), two_workers)
    ap = pd.read_csv(run / "results.csv").query("metric == 'ap50'").set_index("method")
    assert set(ap.index) == {"mentor", "baseline", "self-trained", "apprentice"}
    assert (set(ap["split"]), set(ap["n"])) == ({"test"}, {6})
    assert ap["value"]["mentor"] == 100
    assert ap["value"]["apprentice"] > 80
    assert pd.read_csv(run / "tables/summary.csv")["labelled"].tolist() == [9]


def test_a_class_name_stays_text_in_tables_and_paths(tmp_path_factory, two_workers):
    run = voc_run(tmp_path_factory.getbasetemp(), two_workers)
    for table in run / "results.csv", *run.glob("tables/*.csv"):
        with table.open() as file:
            totals = {""} if table.name == "scores.csv" else set()
            assert {row["class"] for row in csv.DictReader(file)} == {f"'{SIGN}", *totals}
    (model,) = (run / "models/apprentice").glob("*/")
    assert dkt.load(model).label == SIGN
    assert {path.name for path in run.parent.iterdir() if path.name[0] != "."} == {
        *("VOCdevkit", "pool", "mentor.csv", "run")
    }
