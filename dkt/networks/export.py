"""The ONNX around a network: the preparation of an image before it, and a classifier after it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dkt import __version__

OPSET = 18  # the first whose Resize has antialiasing
# With these settings, onnxruntime resizes bytes as Pillow does.
_RESIZE = 'Resize <mode = "{}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1>'


@dataclass(frozen=True)
class Preparation:
    """How an image is brought to a network's size. Pairs are (height, width).

    Attributes
    ----------
    size
        What it is scaled to: a pair, or the length of its shorter side.
    longest, multiple
        With a shorter side: the limit of the longer one, and what both are rounded down to.
    crop, rounds
        The middle part that is kept, and whether an odd margin is rounded, as timm does, or cut.
    most_oblong
        An image whose sides differ by more than this factor is squeezed first.
    pads
        Whether it is first filled up to a square with black, at the right and the bottom.
    """

    size: tuple[int, int] | int
    kernel: str = "cubic"
    longest: int | None = None
    multiple: int = 1
    crop: tuple[int, int] | None = None
    rounds: bool = False
    most_oblong: int | None = None
    pads: bool = False

    @property
    def shape(self) -> tuple[int, int] | None:
        """The size of the result, unless it follows the image's."""
        return self.crop or (None if isinstance(self.size, int) else self.size)

    def graph(self, matrix: np.ndarray, offset: np.ndarray) -> onnx.ModelProto:
        """Return the graph from ``image`` to ``pixels``, in the colours RGB @ matrix + offset."""
        nodes = "x = Unsqueeze(image, zero)"
        x = "x"
        if self.most_oblong:
            nodes += f"""{_sides("x", "given")}
                most = Mul(given_short, most_oblong)
                squeezed_to = Min(given, most)
                {_resize("x", "squeezed", "cubic")}"""
            x = "squeezed"
        if self.pads:
            nodes += f"""{_sides(x, "bare")}
                square = ReduceMax(bare_whole)
                lacking = Sub(square, bare_whole)
                padding = Concat <axis = 0> (zero, zero, lacking)
                padded = Pad({x}, padding, , axes)"""
            x = "padded"
        if isinstance(self.size, int):
            nodes += f"""{_sides(x, "sides")}
                long = ReduceMax(sides)
                bound = Mul(longest, sides_short)
                limit = Div(bound, long)
                exact = Min(size, limit)
                short = Round(exact)
                product = Mul(exact, sides)
                ratio = Div(product, sides_short)
                is_short = Equal(sides, sides_short)
                changed = Where(is_short, short, ratio)
                fits = Equal(short, sides_short)
                wanted = Where(fits, sides, changed)
                share = Div(wanted, multiple)
                count = Floor(share)
                rounded = Mul(count, multiple)
                scaled_to = Max(rounded, multiple)"""
        else:
            nodes += "\nscaled_to = Identity(size)"
        nodes, x = nodes + _resize(x, "scaled", self.kernel), "scaled"
        if self.crop:
            nodes += f"""
                margins = Sub(scaled_to, crop)
                margin = Div(margins, two)
                whole_margin = {"Round" if self.rounds else "Floor"}(margin)
                start = Cast <to = 7> (whole_margin)
                end = Add(start, crop_sides)
                cropped = Slice(scaled, start, end, axes)"""
            x = "cropped"
        nodes += f"""
            values = Cast <to = 1> ({x})
            mixed = MatMul(values, matrix)
            shifted = Add(mixed, offset)
            planes = Transpose <perm = [0, 3, 1, 2]> (shifted)
            pixels = Reshape(planes, shape)"""
        lengths = {"size": self.size, "longest": self.longest or 1e9, "multiple": self.multiple}
        lengths |= {"crop": self.crop or 0, "most_oblong": self.most_oblong or 0, "two": 2}
        whole = {"zero": [0], "one": [1], "three": [3], "axes": [1, 2]}
        whole |= {"crop_sides": [*(self.crop or ())], "shape": [1, 3, *(self.shape or (0, 0))]}
        return _parse(
            "(uint8[height, width, 3] image) => (float[1, 3, rows, columns] pixels)",
            nodes,
            **{name: np.array(value, np.float64) for name, value in lengths.items()},
            **{name: np.array(value, np.int64) for name, value in whole.items()},
            matrix=matrix.astype(np.float32),
            offset=offset.astype(np.float32),
        )


def prepend(front: onnx.ModelProto, network: onnx.ModelProto) -> bytes:
    """Return the file of a `network` that takes ``pixels``, with the graph that makes them."""
    graph, nodes = network.graph, [*front.graph.node, *network.graph.node]
    del graph.input[:], graph.node[:]
    graph.input.extend(front.graph.input)
    graph.node.extend(nodes)
    graph.initializer.extend(front.graph.initializer)
    return network.SerializeToString()


def unpad(network: onnx.ModelProto) -> bytes:
    """Return the file of a detector that pads, with its boxes in shares of the bare image."""
    tail = _parse(
        "(uint8[height, width, 3] image, float[n, 4] boxes) => (float[n, 4] bare_boxes)",
        """image_shape = Shape(image)
            whole_extent = Gather(image_shape, order)
            extent = Cast <to = 1> (whole_extent)
            side = ReduceMax(extent)
            factors = Div(side, extent)
            bare_boxes = Mul(boxes, factors)""",
        order=np.array([1, 0, 1, 0], np.int64),
    )
    network.graph.output[0].CopyFrom(tail.graph.output[0])
    network.graph.node.extend(tail.graph.node)
    network.graph.initializer.extend(tail.graph.initializer)
    return network.SerializeToString()


def export_classifier(
    network: bytes,
    path: Path,
    classes: Sequence[str],
    weights: np.ndarray,
    bias: np.ndarray,
    *,
    multilabel: bool = False,
) -> None:
    """Write an encoder's own file, followed by the softmax or sigmoids of weights @ row + bias."""
    head = _parse(
        f"(float[{weights.shape[1]}] features) => (float[{len(classes)}] probabilities)",
        f"""products = MatMul(weights, features)
            logits = Add(products, bias)
            probabilities = {"Sigmoid" if multilabel else "Softmax"}(logits)""",
        weights=weights.astype(np.float32),
        bias=bias.astype(np.float32),
    )
    model = onnx.load_from_string(network)
    del model.graph.output[:]
    model.graph.output.extend(head.graph.output)
    model.graph.node.extend(head.graph.node)
    model.graph.initializer.extend(head.graph.initializer)
    model.producer_name, model.producer_version = "dkt", __version__
    onnx.helper.set_model_props(model, {"classes": json.dumps(list(classes))})
    path.write_bytes(model.SerializeToString())


def _sides(image: str, name: str) -> str:
    return f"""
        {name}_whole = Shape <start = 1, end = 3> ({image})
        {name} = Cast <to = 11> ({name}_whole)
        {name}_short = ReduceMin({name})"""


def _resize(image: str, name: str, kernel: str) -> str:
    return f"""
        {name}_sides = Cast <to = 7> ({name}_to)
        {name}_shape = Concat <axis = 0> (one, {name}_sides, three)
        {name} = {_RESIZE.format(kernel)} ({image}, , , {name}_shape)"""


def _parse(signature: str, nodes: str, **constants: Any) -> onnx.ModelProto:
    """Read a graph in ONNX's text form. Its inner names get a prefix that no network's have."""
    header = f'<ir_version: 8, opset_import: ["" : {OPSET}]>'
    model = onnx.parser.parse_model(f"{header} dkt {signature} {{ {nodes} }}")
    used = {name for node in model.graph.node for name in node.input} & constants.keys()
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(constants[name], name) for name in sorted(used)
    )
    return onnx.compose.add_prefix(model, "dkt/", rename_inputs=False, rename_outputs=False)
