import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import dkt
from dkt.core.errors import InputError
from dkt.detect.hog.component import Component
from dkt.detect.hog.detector import HogDetector
from dkt.detect.hog.features import hog
from dkt.detect.hog.pyramid import pack
from dkt.io.tables import write_table
from dkt.report.detect_tiles import templates


@pytest.mark.parametrize("name", [name for name in dkt.__all__ if name.startswith("plot_")])
def test_a_figure_draws_on_new_axes_or_those_given(name, request):
    plot = getattr(dkt, name)
    job = "detect_run" if "detect" in plot.__module__ else "classify_run"
    run = request.getfixturevalue("unlabelled_squares" if name == "plot_training" else job)
    given = Figure().subplots()
    assert plot(run, ax=given) is given
    ax = plot(run)
    ax.figure.canvas.draw()
    assert ax.lines or ax.images or ax.patches


def test_precision_and_recall_are_the_runs(detect_run):
    lines = {line.get_label(): line for line in dkt.plot_precision_recall(detect_run).lines}
    table = pd.read_csv(detect_run / "tables/precision_recall.csv").query("method == 'mentor'")
    assert set(lines) == {"mentor", "baseline", "self-trained", "apprentice"}
    np.testing.assert_array_equal(lines["mentor"].get_xydata(), table[["recall", "precision"]])


def test_mined_boxes_run_from_surest_to_most_doubtful(detect_run):
    captions = [text.get_text() for text in dkt.plot_mined_boxes(detect_run).texts]
    scores = [float(caption.split(": ")[1]) for caption in captions]
    assert len(scores) > 1
    assert scores == sorted(scores, reverse=True)


def test_top_images_are_read_for_a_class_named_by_its_word(classify_run):
    ax = dkt.plot_top_images(classify_run, "lemon")
    answers = pd.read_csv(classify_run / "tables/answers.csv").query("setting == 'generalized'")
    taken = answers[answers["class"] == "n07749582"].nlargest(8, "probability")
    assert len(ax.images) == len(taken) > 0
    assert [text.get_text() == "lemon" for text in ax.texts] == taken["right"].tolist()
    with pytest.raises(InputError, match="no unseen class 'melon'"):
        dkt.plot_top_images(classify_run, "melon")


def test_the_best_and_worst_classes_are_shown_in_order(tmp_path):
    names = [f"{number:03}" for number in range(30)]
    table = {"setting": "sharing", "class": names, "name": names, "accuracy": range(30)}
    write_table(pd.DataFrame(table), tmp_path / "tables/classes.csv")
    ax = dkt.plot_class_accuracy(tmp_path)
    assert [label.get_text() for label in ax.get_yticklabels()] == names[:-9:-1] + names[7::-1]
    assert [bar.get_width() for bar in ax.patches] == [*range(29, 21, -1), *range(7, -1, -1)]


def test_a_templates_strokes_run_along_the_edges_that_it_likes(tmp_path):
    ys, xs = np.mgrid[:24, :24]
    falling_edge = np.where(ys > xs, 255, 0).astype(np.uint8)[..., None].repeat(3, axis=2)
    root = hog(pack(falling_edge, bgr=False), 8, 0, 0)[1:2, 1:2]
    HogDetector.of("edge", (Component(root.copy()),)).save(tmp_path / "models/apprentice/edge")
    (tile,) = templates(tmp_path, "edge")
    assert np.trace(tile.rgb[..., 0]) > 3 * np.trace(tile.rgb[:, ::-1, 0])


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(InputError, match="folder of a finished run"):
        dkt.plot_overlaps(tmp_path)
