"""Both `run` commands: on a real Slurm of two nodes, and again after one input has changed."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import dkt
from tests.classify.zoo import WORDNET
from tests.faults.harness import DKT, complete
from tests.faults.inputs import CLASSES, write_clip
from tests.faults.jobs import SETTLED, assert_same, write_backbone
from tests.networks.models import save_encoder

exhaustive = pytest.mark.exhaustive


def classify(inputs, *more):
    options = ["--kind", "bow", "--withhold", "2", "--wordnet", WORDNET, *SETTLED.split()]
    return [*DKT, "classify", "run", inputs / "few", *options, "--out", "run", *more]


def detect(inputs, *more):
    options = ["--class", "ring", "--mentor", inputs / "detector"]
    labelled = ["--labelled", inputs / "labelled" / "boxes.csv"]
    return [*DKT, "detect", "run", inputs / "clip.mp4", *options, *labelled, "--out", "run", *more]


def results(root):
    return pd.read_csv(root / "run" / "results.csv")


def test_the_classify_study_runs_in_slurm_jobs(inputs, root, slurm):
    slurm.complete(classify(inputs), root)
    errors = results(root).query("metric == 'top1-error' and setting == 'sharing'")
    assert errors.set_index("method").loc["one-vs-all", "value"].min() < 65  # chance is 83
    assert "zero-shot" in set(results(root)["setting"])
    assert list((root / "dkt-logs").iterdir()) and not slurm.jobs()


def test_the_detect_study_runs_in_slurm_jobs(inputs, root, slurm):
    unseen = inputs / "pool" / "boxes.csv"  # the mentor has learnt from all that is labelled
    slurm.complete(detect(inputs, "--test", unseen), root)
    found = results(root).query("metric == 'ap50'").groupby("method")["value"].min()
    assert found[["mentor", "baseline", "apprentice"]].min() > 80
    assert list((root / "dkt-logs").iterdir()) and not slurm.jobs()


def test_nodes_without_torch_run_a_network_that_only_the_login_host_has(inputs, root, slurm, hf):
    own = slurm.folder / "login" / "scratch" if slurm.has_hosts else slurm.scratch
    save_encoder(own / "vit")
    options = ["--encoder", f"hf:{slurm.scratch / 'vit'}", "--out", "run"]
    slurm.complete([*DKT, "classify", "run", inputs / "few", *options], root)
    assert results(root).query("metric == 'top1-error'")["value"].between(0, 100).any()
    assert (root / "run" / "report.html").is_file()


@exhaustive
def test_nodes_train_a_neural_detector_and_run_it_without_torch(inputs, root, slurm, hf):
    write_backbone(inputs / "backbone")
    neural = ["--kind", "neural", "--epochs", "1", "--backbone", inputs / "backbone"]
    study = [*DKT, "detect", "run", inputs / "clip.mp4", "--class", "ring", "--out", "run"]
    slurm.complete([*study, "--mentor", inputs / "detector", *neural], root, torch=True)
    model = root / "run" / "models" / "apprentice" / "ring"
    predict = [*DKT, "detect", "predict", model, inputs / "pool", "--threshold", "0"]
    slurm.complete([*predict, "--out", "found"], root)
    dkt.predict_boxes(model, inputs / "pool", root / "here", threshold=0)
    found, here = (dkt.read_boxes(root / name).boxes for name in ("found", "here"))
    assert len(found)
    pd.testing.assert_frame_equal(found, here)


@exhaustive
@pytest.mark.parametrize("study", [classify, detect])
def test_a_study_is_the_same_anywhere_and_a_dry_run_writes_nothing(
    inputs, root, slurm, study, monkeypatch
):
    assert "total" in complete(study(inputs, "--dry-run"), root).stdout
    assert not list(root.iterdir())
    (here := root.parent / "here").mkdir()
    complete(study(inputs, "--workers", "1"), here)
    with monkeypatch.context() as patch:
        patch.delenv("NUMBA_CACHE_DIR")  # each host compiles into its own scratch folder
        slurm.complete(study(inputs), root)
    pd.testing.assert_frame_equal(results(root), results(here))
    again = complete(study(inputs), root).commits
    assert [part for part in again if "/.dkt-" not in part] == []  # the report is drawn anew


@exhaustive
def test_a_corrected_attribute_costs_no_feature_extraction(inputs, root):
    traits = pd.DataFrame(
        {
            "class": CLASSES,
            "furry": [1, 1, 1, 0, 0, 0],
            "rides": [0, 0, 1, 1, 1, 0],
            "indoor": [1, 1, 0, 0, 0, 1],
        }
    )
    runs = []
    for indoor in (1, 0):
        traits.loc[0, "indoor"] = indoor
        traits.to_csv(root / "traits.csv", index=False)
        runs.append(complete(classify(inputs, "--attributes", "traits.csv"), root))
    assert any(".zarr" in part for part in runs[0].commits)
    assert runs[1].commits and not any(".zarr" in part for part in runs[1].commits)


@exhaustive
def test_a_changed_photo_redoes_its_chunk_alone(inputs, root):
    shutil.copytree(inputs / "photos", root / "photos")
    command = [*DKT, "classify", "features", "photos", "--codebook", inputs / "codebook", "--out"]
    assert len(complete([*command, "out"], root).commits) == 5
    shutil.copy(root / "photos" / "cat" / "1.png", root / "photos" / "dog" / "1.png")
    assert len(complete([*command, "out"], root).commits) == 1
    complete([*command, "anew"], root)
    assert_same(root / "out", root / "anew")


@exhaustive
def test_one_more_clip_is_the_only_one_parsed(inputs, root):
    write_clip(root / "more.mp4", 32, seed=9)
    command = [*DKT, "detect", "predict", inputs / "detector"]
    complete([*command, inputs / "clip.mp4", "--out", "out"], root)
    both = complete([*command, "more.mp4", inputs / "clip.mp4", "--out", "out"], root)
    alone = complete([*command, "more.mp4", "--out", "alone"], root)
    assert len(both.commits) == len(alone.commits) > 0


@exhaustive
@pytest.mark.parametrize("study", [classify, detect])
def test_relative_paths_work_on_a_cluster_started_elsewhere(inputs, root, two_workers, study):
    shutil.copytree(inputs, root / "inputs")
    complete(study(Path("inputs"), "--scheduler", two_workers.scheduler_address), root)
    assert results(root)["value"].notna().all()
