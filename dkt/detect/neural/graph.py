"""The ONNX graph around a trained network: scaling, tiling, thresholds and suppression.

`detect` runs the same graph that `export` writes, so the two cannot disagree.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from dkt import __version__
from dkt.networks.export import OPSET

MULTIPLE = 32  # of the sides that the network takes
TILE = 1280  # pixels a side, beyond which a scaled picture is cut
WHOLE = 256  # pixels, up to which an object is whole in some tile
LOWEST_SCORE = 0.02
SAME_OBJECT = 0.55  # the overlap from which the weaker of two boxes of a class is dropped

_ALIASING = 0.5  # the zoom below which pixels are averaged, which takes longer
_UNLIKE = 2.0  # the ratio of areas from which a picture is not like a chip
_MARGIN = WHOLE / 2  # pixels of context around a tile
_SLACK = 16.0  # by which a box's middle may lie outside its tile; suppression drops the repeat
_MOST_BOXES = 1_000_000
_FLOAT, _INTEGER = TensorProto.FLOAT, TensorProto.INT64
_CORNERS = [1, 0, 1, 0]  # takes (rows, columns) to x1, y1, x2, y2


class Scale(NamedTuple):
    """How a picture is scaled: by `factor`, or if `relative` to a square of that side's area.

    If the training pictures may be chips of larger ones, `chip` is their area. A picture of another
    size may then show more ground or finer detail, so it is also seen at a chip's zoom.
    """

    factor: float
    relative: bool
    chip: float = 0

    def zoom(self, area: Any) -> Any:
        """Return the factor for a picture of `area` square pixels."""
        return self.factor / area ** (self.relative / 2)

    def for_part(self, share: float) -> "Scale":
        """Return what scales a `share` of a picture's area as this scales the whole."""
        return Scale(self.factor * share ** (self.relative / 2), self.relative, self.chip * share)


def detector_graph(
    network: bytes, scale: Scale, thresholds: Mapping[int, float], names: Sequence[str] = ()
) -> bytes:
    """Return the file that takes ``image``, and gives ``boxes``, ``scores`` and ``labels``.

    `thresholds` has the network's classes that are wanted, by their numbers. A label is a place
    in it, and in `names`.
    """
    op = _Nodes("picture")
    given = op.Cast(op.Shape("image", end=2), to=_FLOAT)
    area = op.ReduceProd(given)
    zoom = op.Div(float(scale.factor), op.Pow(area, scale.relative / 2))
    if scale.chip:
        is_unlike = op.Greater(op.Abs(op.Log(op.Div(area, float(scale.chip)))), math.log(_UNLIKE))
        zooms = op.Concat(zoom, [float(scale.zoom(scale.chip))], axis=0)
        each = _Nodes("zoom")
        found = _scan(each, network, thresholds, given, each.Gather(zooms, "zoom number"))
        count = op.Add(op.Cast(op.Squeeze(is_unlike), to=_INTEGER), 1)
        corners, chances = _gathered(op, count, len(thresholds), each, found)
    else:
        corners, chances = _scan(op, network, thresholds, given, zoom)

    corners = op.Min(op.Max(corners, 0.0), op.Gather(given, _CORNERS))
    by_class = op.Unsqueeze(op.Transpose(chances), [0])
    kept = op.NonMaxSuppression(
        op.Unsqueeze(corners, [0]), by_class, [_MOST_BOXES], [SAME_OBJECT], [0.0]
    )
    scores = op.GatherND(by_class, kept)
    scores, order = op.TopK(scores, op.Shape(scores), outputs=2)
    kept = op.Gather(kept, order)
    outputs = [
        op.named("boxes", op.Gather(corners, op.Gather(kept, 2, axis=1)), _FLOAT, ["n", 4]),
        op.named("scores", scores, _FLOAT, ["n"]),
        op.named("labels", op.Gather(kept, 1, axis=1), _INTEGER, ["n"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3])
    model = helper.make_model(
        helper.make_graph(op.nodes, "detector", [image], outputs),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="dkt",
        producer_version=__version__,
    )
    helper.set_model_props(model, {"classes": json.dumps(list(names))})
    return model.SerializeToString()


def _scan(
    op: "_Nodes", network: bytes, thresholds: Mapping[int, float], given: str, zoom: str
) -> tuple[str, str]:
    """Return the likely boxes at one `zoom`, in the `given` sides, and their scores by class."""
    cells = op.Max(op.Round(op.Div(op.Mul(given, zoom), float(MULTIPLE))), 1.0)
    sides = op.Mul(cells, float(MULTIPLE))
    shape = op.Concat([1, 3], op.Cast(sides, to=_INTEGER), axis=0)
    planes = op.Transpose(op.Unsqueeze("image", [0]), perm=[0, 3, 1, 2])
    smooth, plain = (_resize_graph(planes, shape, antialias) for antialias in (1, 0))
    planes = op.If(op.Less(zoom, _ALIASING), then_branch=smooth, else_branch=plain)

    counts = op.Ceil(op.Div(sides, float(TILE)))
    core = op.Mul(op.Ceil(op.Div(cells, counts)), float(MULTIPLE))
    each, body = _Nodes("tile"), onnx.load_from_string(network).graph
    found = _tile(each, body, thresholds, planes, op.Gather(counts, [1]), core)
    count = op.Cast(op.ReduceProd(counts, keepdims=0), to=_INTEGER)
    corners, chances = _gathered(op, count, len(thresholds), each, found, body.initializer)
    return op.Mul(corners, op.Gather(op.Div(given, sides), _CORNERS)), chances


def _gathered(
    op: "_Nodes", count: str, classes: int, each: "_Nodes", found: Sequence[str], weights: Any = ()
) -> list[str]:
    """Run `each` `count` times, with the input ``PREFIX number``, and join what it has `found`."""
    value, name = helper.make_tensor_value_info, each.prefix
    inputs = [value(f"{name} number", _INTEGER, []), value(f"{name} going", TensorProto.BOOL, [])]
    outputs = [each.named(f"{name} goes on", f"{name} going", TensorProto.BOOL, [])]
    for what, new in zip((f"{name} corners", f"{name} chances"), found, strict=True):
        inputs.append(value(f"{what} before", _FLOAT, [None, None]))
        joined = each.Concat(f"{what} before", new, axis=0)
        outputs.append(each.named(f"{what} after", joined, _FLOAT, [None, None]))
    body = helper.make_graph(each.nodes, name, inputs, outputs, weights)
    return op.Loop(count, True, np.zeros((0, 4)), np.zeros((0, classes)), body=body, outputs=2)


def _resize_graph(planes: str, shape: str, antialias: int) -> onnx.GraphProto:
    op = _Nodes(name := f"resize {antialias}")
    resized = op.Resize(planes, "", "", shape, mode="linear", antialias=antialias)
    return helper.make_graph(op.nodes, name, [], [op.named(name, resized, TensorProto.UINT8, None)])


def _tile(
    op: "_Nodes",
    body: onnx.GraphProto,
    thresholds: Mapping[int, float],
    planes: str,
    columns: str,
    core: str,
) -> list[str]:
    """Return the likely boxes whose middles lie in a tile's `core`, and their scores by class."""
    number = op.Cast("tile number", to=_FLOAT)
    place = op.Concat(op.Floor(op.Div(number, columns)), op.Mod(number, columns, fmod=1), axis=0)
    low = op.Mul(place, core)
    high = op.Add(low, core)
    start = op.Max(op.Sub(low, _MARGIN), 0.0)
    bounds = (op.Cast(bound, to=_INTEGER) for bound in (start, op.Add(high, _MARGIN)))
    op.named("pixels", op.Cast(op.Slice(planes, *bounds, [2, 3]), to=_FLOAT), _FLOAT, None)
    op.nodes += body.node

    chances = op.Sigmoid(op.Gather("logits", list(thresholds), axis=1))
    passes = op.GreaterOrEqual(chances, np.array([*thresholds.values()], float))
    chances = op.Mul(chances, op.Cast(passes, to=_FLOAT))
    is_likely = op.Greater(op.ReduceMax(chances, [1], keepdims=0), 0.0)
    corners, chances = (op.Compress(each, is_likely, axis=0) for each in ("corners", chances))
    corners = op.Add(corners, op.Gather(start, _CORNERS))
    middles = op.Mul(op.Add(*(op.Gather(corners, yx, axis=1) for yx in ([1, 0], [3, 2]))), 0.5)
    outside = op.Max(op.Sub(low, middles), op.Sub(middles, high))
    is_own = op.Less(op.ReduceMax(outside, [1], keepdims=0), _SLACK)
    return [op.Compress(each, is_own, axis=0) for each in (corners, chances)]


class _Nodes:
    """Calling an operator adds its node, and returns its output's name. Numbers are constants."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.nodes = prefix, list[onnx.NodeProto]()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
            given = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            names = [f"{self.prefix}/{len(self.nodes)}.{n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(operator, given, names, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def named(self, name: str, value: str, kind: int, shape: Any) -> onnx.ValueInfoProto:
        """Give a value a name, and return its description."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return helper.make_tensor_value_info(name, kind, shape)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        return self.Constant(value=onnx.numpy_helper.from_array(array))
