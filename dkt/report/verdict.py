"""What a command comes to, in the few lines that end it in the terminal and open its report."""

import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

from dkt.core.text import hide_secrets

Word = str | Path
"""Text, or a path. A relative path starts from the run's folder, if there is a run."""


@dataclass(frozen=True)
class Verdict:
    """How good a model is, and what to do next.

    Attributes
    ----------
    headline
        One sentence, with the main figure and how sure it is.
    facts
        A line under each of a few short labels, such as Against, Speed and Model.
    notes
        What the figures leave out.
    advice, command
        The step that would help most, and the words of the command that takes it.

    Examples
    --------
    >>> command = ["dkt", "classify", "export", Path("my model"), "--out", "a.onnx"]
    >>> print(Verdict("90% right.", {"Model": Path("my model")}, [], "Use it.", command).text())
    90% right.
      Model: my model
    Next: Use it.
      dkt classify export 'my model' --out a.onnx
    """

    headline: str
    facts: Mapping[str, Word] = field(default_factory=dict)
    notes: Sequence[str] = ()
    advice: str = ""
    command: Sequence[Word] = ()

    def text(self, run: Path | None = None) -> str:
        """Return it for the terminal, with paths that hold in the current folder."""

        def spell(word: Word) -> str:
            return word if isinstance(word, str) else _from_here(run, word)

        width = 1 + max(map(len, self.facts), default=0)
        lines = [self.headline]
        lines += [f"  {label + ':':{width}} {spell(fact)}" for label, fact in self.facts.items()]
        lines += self.notes
        if self.advice:
            lines.append(f"Next: {self.advice}")
        if self.command:
            lines.append(f"  {self.command_line(spell)}")
        return "\n".join(lines)

    def command_line(self, spell: Callable[[Word], str]) -> str:
        """Return the command for a shell, with each word as `spell` gives it."""
        return shlex.join(map(spell, self.command))

    def save(self, file: Path, run: Path) -> None:
        """Write it as JSON, with its absolute paths as `near` gives them for a `run`."""

        def place(path: Path) -> dict[str, str]:
            return {"path": str(near(path, run) if path.is_absolute() else path)}

        command = [hide_secrets(word) if isinstance(word, str) else word for word in self.command]
        text = json.dumps(asdict(self) | {"command": command}, indent=2, default=place)
        file.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, file: Path) -> Self:
        """Undo `save`."""
        return cls(**json.loads(file.read_bytes(), object_hook=_as_path))


def near(path: str | os.PathLike[str], run: Path) -> Path:
    """Return an input's path from a run's folder if they lie side by side, and else in full."""
    path, run = Path(path).parent.resolve() / Path(path).name, run.resolve()
    return Path(os.path.relpath(path, run)) if path.is_relative_to(run.parent) else path


def free(path: Path) -> Path:
    """Return the first name like `path` that is not taken, for an advised command's output."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(other for other in others if not other.exists()) if path.exists() else path


def short(name: str, length: int = 24) -> str:
    """Return a name that fits a headline or a chart. Similar names often differ at their ends."""
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def _as_path(entry: dict[str, str]) -> object:
    return Path(entry["path"]) if "path" in entry else entry


def _from_here(run: Path | None, path: Path) -> str:
    if run is not None:
        path, here = Path(os.path.normpath(run.resolve() / path)), Path.cwd()
        path = path.relative_to(here) if path.is_relative_to(here) else path
    return f"./{path}" if str(path).startswith("-") else str(path)
