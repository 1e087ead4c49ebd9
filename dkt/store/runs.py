"""The folder of a run, and its record of the settings and versions used."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dkt.errors import InputError
from dkt.store.groups import Format

FORMAT = Format("dkt-run", 1)
_LIBRARIES = ("dask", "numba", "numpy", "opencv-python-headless", "scikit-learn", "scipy", "zarr")


def check_run(run: Path, job: str, *, overwrite: bool) -> None:
    """Refuse a folder that holds anything but an earlier run of the same `job`."""
    if run.exists() and not run.is_dir():
        raise InputError(f"{run} is a file. Give --out the name of a folder.")
    if overwrite or all(path.name.startswith(".") for path in run.glob("*")):
        return
    if read_record(run).get("job") != job:
        raise InputError(
            f"{run} is not empty, and is not a run of dkt {job}. Choose another --out, or pass "
            "--overwrite to write into it."
        )


def read_record(run: Path) -> dict[str, Any]:
    """Return what `record_run` wrote, or nothing if the folder is not a run's."""
    try:
        record = json.loads((run / "settings.json").read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict) or record.get("format") != FORMAT.name:
        return {}
    FORMAT.check_version(run, record)
    return record


def record_run(run: Path, job: str, settings: Mapping[str, Any]) -> None:
    """Write ``settings.json``, which also marks the folder as a run's."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    record = FORMAT.attrs | {"job": job, "settings": settings, "versions": versions}
    run.mkdir(parents=True, exist_ok=True)
    draft = run / ".settings.json.partial"
    draft.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="utf-8")
    draft.replace(run / "settings.json")
