"""Turning a network in torch into one ONNX file, and checking that it gives the same answers."""

import io
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from PIL import Image

from dkt.core.errors import InputError
from dkt.networks.export import OPSET, Preparation, prepend, unpad
from dkt.networks.originals import MOST_OBLONG, Original
from dkt.networks.run import Network, start_session

logger = logging.getLogger(__name__)

_LIBRARY_BYTES = {"onnx": 60 * 2**20, "torch": 400 * 2**20}
_BYTES_A_PIXEL = 600  # what a network computes on the way
_MOST_BYTES = 2**31 - 2**20  # of an ONNX file
_SAME_PIXELS, _SAME_OUTPUTS = 0.5, 1e-3  # a mean in grey levels, and the largest difference


def convert(original: Original) -> tuple[Network, bytes]:
    """Return what is known of a network, and its file; no file if that would give other answers."""
    spec, whole, probes = original.spec, original.whole, _probes()
    expected = original.check_complete(probes[0])
    try:
        graph = _to_onnx(original, probes)
    except Exception as error:  # the exporter and onnxruntime raise many kinds
        if not _agree(expected, original(probes[0])):
            raise InputError(
                f"{spec} gives one image other answers each time. Choose another."
            ) from None
        cause, graph = " ".join(str(error).split())[:200].rstrip("."), b""
        logger.warning(
            "%s cannot be converted to ONNX (%s). It runs in torch, so workers need the hf extra "
            "and its files%s.",
            *(
                spec,
                cause,
                "" if spec.task == "boxes" else ", and a model on it cannot be exported",
            ),
        )
    network = Network(
        spec,
        None,
        "",
        original.checksum,
        _memory(original, probes[1], len(graph)),
        original.labels,
        math.exp(float(getattr(whole, "logit_scale", 0))),
        float(getattr(whole, "logit_bias", 0)),
        whole.config.model_type,
    )
    return network, graph


def _probes() -> list[np.ndarray]:
    """Smooth random images: a wide one, a tall one beyond a detector's longest side, a square."""
    seeds = np.random.default_rng(0).integers(0, 256, (3, 40, 40, 3), np.uint8)
    sizes = [(333, 250), (301, 620), (97, 97)]
    return [np.array(Image.fromarray(x).resize(s)) for x, s in zip(seeds, sizes, strict=True)]


def _to_onnx(original: Original, probes: list[np.ndarray]) -> bytes:
    """Trace the model, put the preparation before it, and check the two on `probes`."""
    import torch

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = original.model

        def forward(self, pixels: Any) -> Any:
            return original.forward(pixels)

    if _weight_bytes(original) > _MOST_BYTES:
        raise ValueError("a file holds 2 GiB at most")
    names, preparation = original.output_names, _preparation(original, probes)
    front = preparation.graph(*original.colours)
    prepare = start_session(front.SerializeToString())
    with warnings.catch_warnings(action="ignore"):  # of branches on sizes, which are checked below
        torch.onnx.export(
            Traced().eval(),
            (torch.from_numpy(prepare(probes[0])[0]),),
            body := io.BytesIO(),
            input_names=["pixels"],
            output_names=names,
            dynamic_axes={} if preparation.shape else {"pixels": {2: "rows", 3: "columns"}},
            opset_version=OPSET,
            dynamo=False,  # tracing takes seconds, where the newer exporter takes minutes
        )
    model = onnx.load_from_string(body.getvalue())
    graph = prepend(front, model)
    probe = probes[1]  # of another shape than the one that was traced
    if not _agree(start_session(graph)(probe), original.outputs(pixel_values=prepare(probe)[0])):
        raise ValueError("its answers would differ")
    return unpad(model) if original.pads else graph


def _agree(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    """Whether features are the same, or boxes and scores in any order."""
    if len(ours) > 1:
        ours, theirs = ([np.sort(each, axis=0) for each in found[:2]] for found in (ours, theirs))
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 0, _SAME_OUTPUTS) for a, b in pairs)


def _preparation(original: Original, probes: list[np.ndarray]) -> Preparation:
    """Find which preparation gives the pixels of the model's own.

    Each family of models reads its settings in its own way, so the likely readings are tried.
    """
    if original.size:
        return Preparation((original.size, original.size))
    wanted = [np.asarray(original.inputs(probe)["pixel_values"]) for probe in probes]

    def error(preparation: Preparation) -> float:
        prepare = start_session(preparation.graph(*original.colours).SerializeToString())
        pairs = ((prepare(probe)[0], theirs) for probe, theirs in zip(probes, wanted, strict=True))
        return max(np.abs(a - b).mean() if a.shape == b.shape else np.inf for a, b in pairs)

    errors = {each: error(each) for each in _readings(original, {w.shape[2:] for w in wanted})}
    best = min(errors, key=errors.__getitem__)
    if errors[best] > _SAME_PIXELS * np.abs(original.colours[0]).max():
        raise ValueError("it prepares images in a way of its own")
    return best


def _readings(original: Original, shapes: set[Any]) -> Iterator[Preparation]:
    """Yield the preparations that a processor's settings may mean, given the `shapes` it makes."""
    timm = getattr(original.processor, "data_config", {})
    settings = original.processor.to_dict() | timm
    size = {name: side for name, side in dict(settings.get("size") or {}).items() if side}
    oblong = None if original.spec.task == "boxes" else MOST_OBLONG
    for kernel in "cubic", "linear":
        if len(shapes) > 1:
            for multiple in 1, 16:  # YOLOS takes whole patches
                shorter, longest = size.get("shortest_edge", 1), size.get("longest_edge")
                yield Preparation(shorter, kernel, longest, multiple, most_oblong=oblong)
            continue
        (shape,) = shapes
        yield Preparation(shape, kernel, most_oblong=oblong, pads=original.pads)
        kept = settings.get("crop_pct") or 0.875
        for side in sorted({*size.values(), min(shape), int(min(shape) / kept)}):
            for scaled in (side, (side, side)) if side >= max(shape) else ():
                yield Preparation(scaled, kernel, None, 1, shape, bool(timm), oblong)


def _weight_bytes(original: Original) -> int:
    return sum(weights.nbytes for weights in original.model.parameters())


def _memory(original: Original, probe: np.ndarray, file_bytes: int) -> int:
    """The library, the weights as they are loaded, and what is computed from a large input."""
    pixels = math.prod(original.inputs(probe)["pixel_values"].shape[2:])
    if not file_bytes:
        return _LIBRARY_BYTES["torch"] + _weight_bytes(original) + _BYTES_A_PIXEL * pixels
    heads = getattr(original.config, "num_attention_heads", None)
    is_global = isinstance(heads, int) and original.patch >= 8
    attention = 12 * heads * (pixels // original.patch**2) ** 2 if heads and is_global else 0
    return _LIBRARY_BYTES["onnx"] + 4 * file_bytes + _BYTES_A_PIXEL * pixels + attention
