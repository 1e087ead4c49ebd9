"""The user's own code as a mentor: a function, an object, or ``module:name``."""

import importlib.util
import inspect
import io
import pkgutil
import runpy
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import PicklingError
from typing import Any, Protocol, Self, TypeVar, cast

import cloudpickle
import numpy as np

from dkt.core.boxes import areas, clip
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.detect.mentors.base import ModelSource, Prediction
from dkt.detect.model import Detections
from dkt.detect.options import Scan
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture
from dkt.runtime.workers import client_for

T = TypeVar("T")

_loaded: dict[object, tuple[str, Any]] = {}
_first_states: dict[str, str] = {}  # for each state in which dkt's calls left an object


class Mentor(Protocol):
    """Anything that finds objects in one picture.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> from PIL import Image
    >>> def bright_patch(frame):
    ...     ys, xs = np.nonzero(frame[..., 0] > 200)
    ...     return [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]], [0.9], ["lamp"]
    >>> photo = Image.new("RGB", (80, 60))
    >>> photo.paste("white", (10, 20, 30, 50))
    >>> photo.save("night.png")
    >>> found = dkt.predict_boxes(bright_patch, "night.png", "lamps.csv")
    >>> found.boxes[["label", "x1", "y1", "x2", "y2"]].to_numpy().tolist()
    [['lamp', 10.0, 20.0, 30.0, 50.0]]
    """

    def __call__(self, frame: np.ndarray, /) -> Any:
        """Take RGB ``uint8[height, width, 3]`` and return ``(boxes, scores[, labels])``.

        `boxes` is ``[n, 4]``: x1, y1, x2, y2 in pixels. Higher `scores` are surer, on any scale.
        A mentor of one class may leave out `labels`. A dict with these three keys also serves.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonMentor(ModelSource):
    """A `Mentor` that travels to the workers unloaded.

    Attributes
    ----------
    load
        Returns the mentor, and is quick after its first call in a process.
    digest
        Changes when its code does.
    known
        The classes that it knows, if it tells them.
    """

    load: Callable[[], Mentor]
    digest: str
    known: tuple[str, ...] | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.known

    def cache_key(self, scan: Scan) -> object:
        return self.digest

    @classmethod
    def predict(cls, job: Prediction) -> list[BoxSet]:
        client_for()  # a user's code may hold the GIL, or be unfit for threads
        return super().predict(job)

    @classmethod
    def find(cls, models: Sequence[Self], frame: np.ndarray, scan: Scan) -> list[Detections]:
        return [model.detect(frame) for model in models]

    def detect(self, frame: np.ndarray) -> Detections:
        """Call the mentor, and return those of its boxes that lie inside the frame."""
        answer = self.load()(frame)
        try:
            boxes, scores, labels = _as_arrays(answer)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The mentor {self.name} gave an answer that dkt cannot use ({error}). Return "
                "boxes of shape (n, 4) as x1, y1, x2, y2 in pixels, n scores, and perhaps n labels."
            ) from None
        boxes = clip(boxes, frame.shape[1], frame.shape[0])
        visible = areas(boxes) > 0
        return Detections(boxes[visible], scores[visible], labels[visible])


@dataclass(frozen=True, eq=False, kw_only=True)
class _ObjectMentor(PythonMentor):
    """One that is known by its state. What being called does to that makes it no other mentor."""

    @classmethod
    def predict(cls, job: Prediction) -> list[BoxSet]:
        try:
            return super().predict(job)
        finally:
            job.sources[0].note_state()

    def milliseconds(self, pictures: Sequence[Picture], scan: Scan, folder: Path) -> float:
        try:
            return super().milliseconds(pictures, scan, folder)
        finally:
            self.note_state()

    def note_state(self) -> None:
        with suppress(TypeError, PicklingError):
            _first_states[_state_of(self.load())] = self.digest


def from_callable(mentor: Mentor) -> PythonMentor:
    """Wrap a function, or an object that is called like one."""
    name = getattr(mentor, "__qualname__", type(mentor).__qualname__)
    try:
        state = _state_of(mentor)
    except (TypeError, PicklingError) as error:
        raise InputError(
            f"The mentor {name} cannot be sent to workers ({error}). Put it in a module, and give "
            "it as 'module:name', so that each worker loads its own."
        ) from None
    return _ObjectMentor(name=name, load=lambda: mentor, digest=_first_states.get(state, state))


def from_module(name: str) -> PythonMentor:
    """Wrap ``module:function`` or ``file.py:function``. A class is made once on each worker."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py") or Path(module).name != module:
        file = Path(module.removesuffix(".py") + ".py").absolute()
        folder, module = file.parent, str(file)
    define = once((module, attribute), partial(_define, str(folder), module, attribute))
    try:
        _, code = define()
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"The mentor {name} cannot be imported: {error}. Give file.py:function, or "
            "module:function for a module that is installed or in this folder."
        ) from None
    load = once((module, attribute, "made"), partial(_make, define))
    return PythonMentor(name=name, load=load, digest=fingerprint(module, attribute, code))


def once(key: object, load: Callable[[], T]) -> Callable[[], T]:
    """Return `load`, made to run once in each process, in place of an earlier one of that `key`.

    So a notebook, or a worker that outlives a command, never answers with yesterday's weights.
    """
    return partial(_load_once, key, uuid.uuid4().hex, load)


def _load_once(key: object, opening: str, load: Callable[[], T]) -> T:
    if _loaded.get(key, ("",))[0] != opening:
        _loaded.pop(key, None)
        _loaded[key] = opening, load()
    return _loaded[key][1]


def _make(define: Callable[[], tuple[Any, object]]) -> Mentor:
    mentor, _ = define()
    return cast(Mentor, mentor() if inspect.isclass(mentor) else mentor)


def _define(folder: str, module: str, attribute: str) -> tuple[Any, list[bytes]]:
    """Return a mentor and its code. Its file is run anew, where an import would miss an edit."""
    if folder not in sys.path:
        sys.path.append(folder)
    file, package = module, None
    if not module.endswith(".py"):
        spec = None if module == "__main__" else importlib.util.find_spec(module)
        file, package = (spec.origin or "", spec.parent) if spec else ("", None)
    if file.endswith(".py"):
        code = Path(file).read_bytes()
        names = runpy.run_path(file, run_name=f"{package}.__mentor__" if package else "__mentor__")
        found = names.get(attribute)
    else:
        code, found = b"", pkgutil.resolve_name(f"{module}:{attribute}")
    if not callable(found):
        raise AttributeError(f"{attribute} is not a function there")
    return found, [code, _source_of(found)]


class _StatePickler(cloudpickle.Pickler):
    def persistent_id(self, item: object) -> str | None:
        """A script's class would be pickled with a number that differs in every process."""
        return f"{item.__module__}.{item.__qualname__}" if isinstance(item, type) else None


def _state_of(mentor: Mentor) -> str:
    _StatePickler(state := io.BytesIO()).dump((mentor, type(mentor).__call__))
    return fingerprint(state.getvalue(), _source_of(mentor))


def _source_of(mentor: Any) -> bytes:
    """The file that defines a mentor."""
    mentor = inspect.unwrap(mentor.func if isinstance(mentor, partial) else mentor)
    with suppress(TypeError, OSError):
        defined = mentor if inspect.isroutine(mentor) or inspect.isclass(mentor) else type(mentor)
        return Path(inspect.getfile(defined)).read_bytes()
    return b""


def _as_arrays(answer: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if isinstance(answer, Mapping):
        answer = answer["boxes"], answer["scores"], answer.get("labels")
    given_boxes, given_scores, *rest = answer
    boxes, scores = np.asarray(given_boxes, float), np.asarray(given_scores, float).reshape(-1)
    given_labels = rest[0] if rest else getattr(answer, "labels", None)
    labels = np.full(len(scores), "") if given_labels is None else np.asarray(given_labels, str)
    if not (boxes.size or scores.size):
        boxes = boxes.reshape(0, 4)
    if boxes.shape != (len(scores), 4) or labels.shape != scores.shape:
        raise ValueError(f"boxes {boxes.shape}, scores {scores.shape}, labels {labels.shape}")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ValueError("NaN or infinite values")
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("x2 is less than x1, or y2 less than y1")
    return boxes, scores, labels
