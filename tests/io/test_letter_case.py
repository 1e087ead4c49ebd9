"""Outputs on a file system that ignores letter case, as macOS's and Windows's do."""

import io
import os
from pathlib import Path

import pytest
import xarray as xr

from dkt.core.errors import InputError
from dkt.detect.folders import stores_of, write_classes
from dkt.io.output import check_output
from tests.io.test_output import contents, export


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A folder in which any spelling leads to a name."""
    listdir = os.listdir

    def found(path):
        if not (isinstance(path, str | Path) and Path(path).is_relative_to(tmp_path)):
            return path
        place = tmp_path
        for part in Path(path).relative_to(tmp_path).parts:
            names = listdir(place) if os.access(f"{place}/", os.F_OK) else []
            place /= next((name for name in names if name.lower() == part.lower()), part)
        return place

    def patch(module, name, paths=1):
        real = getattr(module, name)
        call = lambda *a, **options: real(*map(found, a[:paths]), *a[paths:], **options)  # noqa: E731
        monkeypatch.setattr(module, name, call)

    for name in "stat", "lstat", "unlink", "mkdir", "rmdir", "open", "listdir", "scandir":
        patch(os, name)
    patch(io, "open")
    patch(os, "rename", 2)
    patch(os, "replace", 2)
    return tmp_path


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_export_replaces_its_files_under_another_spelling(root, overwrite):
    export(root / "out", {"A.txt": "1", "B.txt": "1"})
    export(root / "out", {"a.txt": "1", "b.txt": "2"}, overwrite)
    assert sorted(contents(root / "out").values()) == ["1", "2"]


def test_both_spellings_are_files_of_their_own_where_case_counts(tmp_path):
    export(tmp_path / "out", {"A.txt": "1"})
    (tmp_path / "out/a.txt").write_text("mine")
    with pytest.raises(InputError, match=r"a\.txt exists"):
        export(tmp_path / "out", {"a.txt": "2"})


def test_no_output_takes_the_place_of_an_input_under_another_spelling(root):
    (root / "photos/cats").mkdir(parents=True)
    with pytest.raises(InputError, match="is or holds the input"):
        check_output(root / "Photos", overwrite=True, inputs=[root / "photos/cats"])


def test_a_class_that_is_spelt_anew_keeps_its_detector(root):
    for labels in ["Car", "bus"], ["car", "bus"]:
        datasets = {label: xr.Dataset(attrs={"label": label}) for label in labels}
        write_classes(root / "model", datasets, overwrite=True)
    assert [store.name for store in stores_of(root / "model")] == ["car", "bus"]
