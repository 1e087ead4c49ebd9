"""Writing files for users without destroying theirs."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dkt.errors import InputError


def work_folder(out: Path) -> Path:
    """Return where the work behind an output is kept, so that a second run can use it."""
    return out.resolve().with_name(f"{out.resolve().name}.work")


def refuse_output_over_inputs(out: str | os.PathLike[str], inputs: Iterable[object]) -> None:
    """Refuse an output that is, or holds, one of those `inputs` that are paths."""
    target = Path(out).resolve()
    for given in inputs:
        path = Path(given) if isinstance(given, str | os.PathLike) else None
        if path and path.exists() and path.resolve().is_relative_to(target):
            raise InputError(f"The output {out} is or holds the input {given}. Choose another.")


@contextmanager
def staged(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a stand-in for `path`. What is written at it or beside it moves into place at the end.

    A hidden file beside `path` lists what was written. A later export replaces or removes those
    files. If one of them was changed since, or another file is in the way, that takes `overwrite`.
    """
    target = Path(path).resolve()
    home, record = target.parent, target.parent / f".{target.name}.dkt"
    try:
        home.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".dkt-", dir=home) as scratch:
            yield Path(scratch, target.name)
            new = {str(f.relative_to(scratch)) for f in Path(scratch).rglob("*") if f.is_file()}
            stamps = json.loads(record.read_text()) if record.exists() else {}
            ours = {name for name in stamps if (home / name).is_file()}
            edited = {name for name in ours if stamps[name] != _stamp(home / name)}
            theirs = sorted(edited | {name for name in new - ours if (home / name).exists()})
            if theirs and not overwrite:
                raise InputError(
                    f"{home / theirs[0]} exists, and dkt did not write it or it has been edited. "
                    "Choose another output, or pass --overwrite."
                )
            for name in ours - new:
                (home / name).unlink()
            for name in new:
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).replace(home / name)
            Path(scratch, record.name).write_text(json.dumps({n: _stamp(home / n) for n in new}))
            Path(scratch, record.name).replace(record)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another.") from None


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]
