"""Running a converted network, which takes onnxruntime alone."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xarray as xr

from dkt.core.errors import InputError
from dkt.io.late import patiently
from dkt.io.output import atomic_write, link_file
from dkt.io.paths import read_bytes
from dkt.networks.specs import Spec
from dkt.store.format import read_group

GROUP = "network"
"""Where a stored model holds its network."""

_LOADING = threading.Lock()

Queries = np.ndarray | tuple[str, ...]
"""Prompts as a detector takes them: their embeddings if it was converted, or else the texts."""


@dataclass(frozen=True, eq=False)
class Network:
    """Takes an RGB image of any size, and gives ``features``, or ``boxes``, ``scores``, ``labels``.

    Boxes are in shares of the image's width and height. Images go through one at a time, so that
    none can sway another's result. It is loaded at its first call. A text-prompted detector is
    asked through `locate`.

    Attributes
    ----------
    file, checksum
        The ONNX file or its content, and its digest. A network that could not be converted has no
        file, and runs in torch.
    weights
        A digest of the weights as they came.
    memory
        The bytes that it takes to run.
    labels
        A detector's classes. One that takes prompts has none.
    scale, bias
        What turns an image-text model's cosines into logits.
    family
        Its ``model_type`` in transformers.
    """

    spec: Spec
    file: Path | bytes | None = field(repr=False)
    checksum: str
    weights: str
    memory: int
    labels: tuple[str, ...] = ()
    scale: float = 1.0
    bias: float = 0.0
    family: str = ""

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        return self._runner(_cores())(np.ascontiguousarray(image))

    def map(self, images: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Call it for each image. One to a core is quicker than all cores on each in turn."""
        if not (self.file and 1 < (cores := _cores()) <= len(images)):
            return [self(image) for image in images]
        with ThreadPoolExecutor(cores) as threads:
            return list(threads.map(self._runner(1), map(np.ascontiguousarray, images)))

    def locate(self, image: np.ndarray, prompts: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return a text-prompted detector's boxes, and their (boxes, prompts) probabilities."""
        if isinstance(prompts, np.ndarray):
            boxes, embeddings, offsets = self(image)
            logits = embeddings @ prompts.T + offsets
        else:
            boxes, logits = self._original(image, prompts)
        return boxes, np.exp(-np.logaddexp(0, -logits))

    def read(self) -> bytes:
        """Return the ONNX file, checked."""
        if isinstance(self.file, bytes):
            return self.file
        assert self.file
        if checksum_of(content := read_bytes(self.file)) != self.checksum:
            raise InputError(f"{self.file} has changed or is damaged. Delete it, and start again.")
        return content

    @contextmanager
    def placed(self, folder: Path) -> Iterator["Network"]:
        """Yield it with its file in `folder`, for workers that see the output but not the cache."""
        if self.file is None:
            yield self
            return
        file = folder.absolute() / f"{self.checksum}.onnx"
        try:
            with atomic_write(file) as draft:
                if isinstance(self.file, bytes):
                    draft.write_bytes(self.file)
                else:
                    link_file(self.file, draft)
            yield replace(self, file=file)
        finally:
            file.unlink(missing_ok=True)

    @property
    def facts(self) -> dict[str, Any]:
        """All but its file, as JSON."""
        return {name: value for name, value in asdict(self).items() if name != "file"}

    @classmethod
    def from_facts(cls, facts: dict[str, Any], file: Path | bytes | None) -> "Network":
        """The inverse of `facts`."""
        typed: dict[str, Any] = {"spec": Spec(**facts["spec"]), "labels": tuple(facts["labels"])}
        return cls(**facts | typed, file=file)

    def to_dataset(self) -> xr.Dataset:
        """The group in which a model holds it."""
        content = np.frombuffer(self.read(), np.uint8)
        return xr.Dataset({"onnx": ("byte", content)}, attrs=self.facts)

    @classmethod
    def held_by(cls, model: Path) -> "Network | None":
        """Read the network of a stored model, if it has one."""
        if not (model / GROUP).is_dir():
            return None
        group = read_group(model, GROUP)
        return cls.from_facts(group.attrs, group["onnx"].to_numpy().tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out what is loaded."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    def _runner(self, threads: int) -> Callable[..., list[np.ndarray]]:
        if not (file := self.file):
            return self._original
        with _LOADING:
            if threads not in self._sessions:
                graph = patiently(file, self.read) if isinstance(file, Path) else file
                self._sessions[threads] = start_session(graph, threads)
        return self._sessions[threads]

    @cached_property
    def _sessions(self) -> dict[int, Callable[..., list[np.ndarray]]]:
        return {}

    @cached_property
    def _original(self) -> Callable[..., list[np.ndarray]]:
        from dkt.networks.originals import open_original

        if (original := open_original(self.spec)).checksum != self.weights:
            raise InputError(f"The weights of {self.spec} have changed. Start again.")
        return original


def checksum_of(content: bytes) -> str:
    """Return the digest by which a file is known."""
    return hashlib.sha256(content).hexdigest()[:32]


def start_session(graph: bytes, threads: int = 0) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function that runs an ONNX graph on an image, by default on this process's cores."""
    session = open_session(graph, threads or _cores())
    return lambda image: session.run(None, {"image": image})


def open_session(graph: bytes, threads: int, *, folded: Path | None = None) -> Any:
    """Load a graph. With `folded`, write it there with its constants worked out, and unfused."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the user's program imported it first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # it would keep a plan for every size of image
    options.log_severity_level = 4  # faults are raised too
    unwanted = ["SkipLayerNormFusion"]  # its kernel takes six times as long as the two it replaces
    if folded:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        unwanted.append("MatMulAddFusion")
    return onnxruntime.InferenceSession(
        graph, options, ["CPUExecutionProvider"], disabled_optimizers=unwanted
    )


def _cores() -> int:
    """This process's share of the cores."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
