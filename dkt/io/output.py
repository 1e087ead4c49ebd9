"""Writing outputs: whole or not at all, by one run at a time, and never over the user's work.

There is one rule. dkt replaces what it wrote itself, as long as nobody has changed it. Whatever
else is in the way is refused before work starts, unless the user asks to `overwrite`. Other files
in an output's folder stay where they are.

A store says in its own attributes that it is dkt's. Plain files are listed, with their checksums,
in a hidden record beside the output.
"""

import errno
import json
import logging
import os
import shutil
import unicodedata
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dkt.core.errors import InputError
from dkt.io.late import arrives
from dkt.io.locks import check_locks, holding
from dkt.io.paths import Location, checksum, stamp
from dkt.io.remote import require_local

logger = logging.getLogger(__name__)

_Record = dict[str, list[Any]]  # for each file, the contents that dkt has given it


def work_folder(out: Path) -> Path:
    """Return where the work behind an output is kept, so that a second run can use it."""
    require_local(out, "This output")
    return out.resolve().with_name(f"{out.resolve().name}.work")


def cache_folder() -> Path:
    """Return where this user's runs keep what they share."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dkt")
    return Path(os.environ.get("DKT_CACHE") or usual).expanduser().absolute()


def check_output(
    out: Location,
    *beside: Location,
    overwrite: bool,
    store: str | None = None,
    inputs: Iterable[object] = (),
    editable: Collection[str] = (),
    work: Path | None = None,
) -> None:
    """Refuse to write `out`, and the files `beside` it, where that would cost the user something.

    Parameters
    ----------
    store
        The name of the output's format, if it is a store.
    inputs
        What the step reads. No path among them may be the output, or lie within it.
    editable, work
        As for `staged`.
    """
    require_local(out, "This output")
    target = Path(out).resolve()
    for given in inputs:
        path = Path(given) if isinstance(given, str | os.PathLike) else None
        if path and os.path.lexists(path) and _lies_in(path.resolve(), target):
            raise InputError(f"The output {out} is or holds the input {given}. Choose another.")
    if store is None:
        if (theirs := format_name(target)) or (target.is_dir() and target.suffix == ".csv"):
            kind = f"a {theirs} store" if theirs else "a folder"
            raise InputError(f"{out} is {kind}. Choose another --out.")
        if not (overwrite or _predates_records(target, work)):
            names = [os.path.relpath(Path(p).resolve(), target.parent) for p in (out, *beside)]
            _refuse(target.parent, _in_the_way(target, names) - set(editable))
    elif target.exists() and not _is_empty(target):
        if (theirs := format_name(target)) is None:
            raise InputError(
                f"{out} exists, and dkt did not write it as a store, or it is damaged. Move it "
                "away, or choose another --out."
            )
        if theirs != store and not overwrite:
            raise InputError(
                f"{out} is a {theirs} store. Choose another --out, or pass --overwrite to "
                "replace it."
            )


def store_attrs(path: Any) -> dict[str, Any]:
    """Return the attributes of the Zarr group at `path`, or nothing if there is none."""
    try:
        return json.loads((path / "zarr.json").read_bytes()).get("attributes", {})
    except (OSError, ValueError):
        return {}


def format_name(path: Any) -> str | None:
    """Return the name of the format of the store at `path`, or None if dkt did not write it."""
    attrs = store_attrs(path)
    return attrs.get("format") if "dkt_version" in attrs else None


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a draft, to be made as a file or a folder, which then takes the place of `path`."""
    require_local(path, "This output")
    draft, old = (path.with_name(f".{uuid.uuid4().hex}.{end}") for end in ("partial", "replaced"))
    _make_folder(path.parent)
    try:
        yield draft
        check_locks()
        if draft.is_dir() and path.is_dir():  # no portable call swaps two folders
            path.rename(old)
        draft.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for left in draft, old:
            shutil.rmtree(left) if left.is_dir() else left.unlink(missing_ok=True)


@contextmanager
def staged(
    out: Location, *, overwrite: bool, editable: Collection[str] = (), work: Path | None = None
) -> Iterator[Path]:
    """Yield a stand-in for `out`. What is written at it or beside it moves into place at the end.

    Files that the last such write made, and this one does not, are removed.

    Parameters
    ----------
    editable
        Files that users are meant to edit, by their paths from `out`'s folder. An edited one stays.
    work
        The work folder of a run, where `out` is that run's table of results.
    """
    require_local(out, "This output")
    target = Path(out).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".dkt-", dir=target.parent) as scratch:
            (draft := Path(scratch, target.parent.name)).mkdir(exist_ok=True)
            yield draft / target.name
            _publish(draft, target, overwrite, editable, work)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another.") from None


def link_file(source: str | Path, place: str | Path) -> None:
    """Give a file a second name, or copy it where the file system has no hard links."""
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    Path(place).unlink(missing_ok=True)
    try:
        os.link(source, place)
    except OSError:
        shutil.copyfile(source, place)


def written_files(out: Path) -> list[Path]:
    """Return the files that `staged` last wrote for `out`."""
    return [out.parent / name for name in _read_record(out)]


def set_aside(*paths: Path, work: Path, copy: bool = False) -> None:
    """Move what no longer matches its inputs to a numbered folder in ``work/replaced``."""
    numbers = [int(each.name) for each in work.glob("replaced/*") if each.name.isdecimal()]
    folder = work / "replaced" / str(max(numbers, default=0) + 1)
    for path in paths:
        folder.mkdir(parents=True, exist_ok=True)
        place = folder / path.name
        shutil.copytree(path, place, symlinks=True) if copy else path.rename(place)
        logger.info("What was at %s is now at %s.", path, place)


@contextmanager
def claim(output: Path) -> Iterator[Path]:
    """Keep other runs from writing `output`, which need not exist yet. Yields the lock file."""
    require_local(output, "This output")
    output = output.resolve()
    if output.is_dir() and not os.access(output.parent, os.W_OK):
        lock = output / ".dkt.lock"
    else:
        lock = output.parent / f".{output.name}.lock"
    with locked(lock, output):
        yield lock


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    """Hold the file `lock` on behalf of `output`, and explain a full disk meanwhile."""
    is_held = False
    try:
        _make_folder(lock.parent)
        with holding(lock, output):
            is_held = True
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(
                f"The disk has no room for {output}: {error.strerror}. "
                "Free some space and run the command again; finished work is kept."
            ) from error
        if is_held:
            raise
        raise InputError(
            f"Cannot write {output}: {error.strerror} ({error.filename}). "
            "Choose another place for the output."
        ) from error


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:  # a file, or else a folder that another host has just made
        if not (arrives(folder) and folder.is_dir()):
            raise


def _publish(
    draft: Path, target: Path, overwrite: bool, editable: Collection[str], work: Path | None
) -> None:
    check_locks()
    files = (file for file in draft.rglob("*") if file.is_file())
    new = {str(file.relative_to(draft)): [_content(file)] for file in files}
    home, old = target.parent, _respelt(_read_record(target), new, target.parent)
    if folders := {name for name in new if (home / name).is_dir()}:
        raise InputError(f"{home / min(folders)} is a folder. Choose another output.")
    if not overwrite and _predates_records(target, work):
        earlier = (home / each.name for each in draft.iterdir() if each.name not in editable)
        set_aside(*filter(Path.exists, earlier), work=work or work_folder(target))
    same = {n for n in new if (home / n).is_file() and [_content(home / n)] == new[n]}
    theirs = _in_the_way(target, new) - same
    kept = theirs & set(editable)
    if not overwrite:
        _refuse(home, theirs - kept)
    # Until all is in place either content is dkt's, so that a rerun after a kill is not refused.
    _write_record(target, old | {name: old.get(name, []) + new[name] for name in new})
    for name in new.keys() - same - kept:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(home / name)
    for name in old.keys() - new.keys() - kept:
        (home / name).unlink(missing_ok=True)
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):
                (home / folder).rmdir()
    _write_record(target, new)


def _lies_in(path: Path, place: Path) -> bool:
    return any(_is_same(each, place) for each in (path, *path.parents))


def _is_same(one: Path, other: Path) -> bool:
    """Whether two paths are equal, or spell one name on a file system that ignores case."""
    with suppress(OSError):
        return one == other or (_folded(one) == _folded(other) and one.samefile(other))
    return False


def _folded(path: str | Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()


def _respelt(record: _Record, names: Iterable[str], home: Path) -> _Record:
    """Spell the recorded files as `names` do, where the file system ignores the difference."""
    recorded, record = {_folded(name): name for name in record}, dict(record)
    for name in set(names) - record.keys():
        if (old := recorded.get(_folded(name))) in record and _is_same(home / old, home / name):
            record[name] = record.pop(old)
    return record


def _is_empty(path: Path) -> bool:
    """A hidden file, such as .gitkeep or .DS_Store, does not fill a folder."""
    return path.is_dir() and all(p.name.startswith(".") and p.is_file() for p in path.iterdir())


def _in_the_way(target: Path, names: Collection[str]) -> set[str]:
    """Return the recorded files that have been changed, and those of `names` that are not dkt's."""
    record = _respelt(_read_record(target), names, target.parent)
    return {
        name
        for name in {*record, *names}
        if (file := target.parent / name).is_file()
        and not (name in record and _is_unchanged(file, record[name]))
    }


def _is_unchanged(file: Path, recorded: list[Any]) -> bool:
    return recorded == list(stamp(file)) or _content(file) in recorded  # dkt 0.1 recorded stamps


def _predates_records(target: Path, work: Path | None) -> bool:
    """Whether dkt 0.1 made a run or a table. It listed no files, so edits cannot be told."""
    is_dkts = work is not None or (target.is_file() and work_folder(target).is_dir())
    return is_dkts and not _record_file(target).exists()


def _refuse(home: Path, names: Collection[str]) -> None:
    if names:
        raise InputError(
            f"{home / min(names)} exists, and dkt did not write it or it has been edited. "
            "Choose another output, or pass --overwrite."
        )


def _content(file: Path) -> str:
    return f"{file.stat().st_size}-{checksum(file):08x}"


def _record_file(target: Path) -> Path:
    return target.with_name(f".{target.name}.dkt")


def _read_record(target: Path) -> _Record:
    try:
        record = dict(json.loads(_record_file(target).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    # A record that came with someone else's folder has no say over files outside it.
    return {n: v for n, v in record.items() if not (Path(n).is_absolute() or ".." in Path(n).parts)}


def _write_record(target: Path, record: _Record) -> None:
    with atomic_write(_record_file(target)) as draft:
        draft.write_text(json.dumps(record))
