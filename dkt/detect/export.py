"""`dkt detect export`: a neural detector as one ONNX file."""

import os
from pathlib import Path

from dkt.core.errors import InputError
from dkt.detect.model import Detector, load_detector
from dkt.io.output import check_output


def export_detector(
    model: Detector | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
) -> Path:
    """Write a neural detector as one ONNX file, which needs only onnxruntime.

    `Detector.export` describes its input and outputs.

    Examples
    --------
    >>> import dkt
    >>> from importlib.resources import files
    >>> dkt.export_detector(files("dkt.demo") / "person-dpm.zarr", "a.onnx")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    dkt.core.errors.InputError: ... --kind neural...
    """
    if Path(out).is_dir():
        raise InputError(f"{out} is a folder. Give --out a name such as model.onnx.")
    check_output(out, overwrite=overwrite)
    detector = model if isinstance(model, Detector) else load_detector(model)
    detector.export(out, overwrite=overwrite)
    return Path(out)
