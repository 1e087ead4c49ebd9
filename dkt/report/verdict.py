"""What a command comes to, in the few lines that end it in the terminal and open its report."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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


def near(path: str | os.PathLike[str], run: Path) -> Path:
    """Return an input's path from a run's folder if they lie side by side, and else in full."""
    path, run = Path(path).resolve(), run.resolve()
    return Path(os.path.relpath(path, run)) if path.is_relative_to(run.parent) else path


def _from_here(run: Path | None, path: Path) -> str:
    if run is not None:
        path, here = (run / path).resolve(), Path.cwd()
        path = path.relative_to(here) if path.is_relative_to(here) else path
    return f"./{path}" if str(path).startswith("-") else str(path)
