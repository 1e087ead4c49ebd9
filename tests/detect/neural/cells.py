"""A made-up network whose answers are known: it boxes each red or green cell of 32 pixels."""

import numpy as np
import onnx
import pandas as pd
from PIL import Image

from dkt.core.boxes import CORNERS
from dkt.detect.neural.detector import ClassModel, Graph, NeuralDetector
from dkt.detect.neural.graph import Scale
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import list_pictures

_BODY = """
<ir_version: 8, opset_import: ["" : 18]>
cells (float[1, 3, rows, columns] pixels) => (float[n, 4] corners, float[n, 2] logits)
<int64[2] planes = {3, -1}, float[3, 2] colours = {0.1, -0.1, -0.1, 0.1, -0.1, -0.1},
 float bias = {-22}, int64[1] one = {1}, float never = {-1}, float side = {32},
 float[4, 4] to_corners = {0, 0, 0, 0, 0, 0, 0, 0, 0, 32, 0, 32, 32, 0, 32, 0},
 float[4] extent = {0, 0, 32, 32}>
{
    means = AveragePool <kernel_shape = [32, 32], strides = [32, 32]> (pixels)
    flat = Reshape(means, planes)
    cells = Transpose(flat)
    mixed = MatMul(cells, colours)
    logits = Add(mixed, bias)
    plane = ReduceMax(means, one)
    every = Greater(plane, never)
    indices = NonZero(every)
    places = Transpose(indices)
    numbers = Cast <to = 1> (places)
    origins = MatMul(numbers, to_corners)
    corners = Add(origins, extent)
}
"""
RED, GREEN = (255, 0, 0), (0, 240, 0)  # which score 0.97 and 0.88


def cell_detector(scale=None, thresholds=(0.5, 0.5)):
    graph = Graph(onnx.parser.parse_model(_BODY).SerializeToString(), 2)
    scale = scale or Scale(1.0, relative=False)
    classes = enumerate(zip(["red", "green"], thresholds, strict=True))
    models = (
        ClassModel(name, graph, n, least, scale, 128.0**2, {}) for n, (name, least) in classes
    )
    return NeuralDetector(tuple(models))


def painted(shape, *cells, side=32):
    """Return a black picture with a colour at each (row, column, colour)."""
    rgb = np.zeros((*shape, 3), np.uint8)
    for row, column, colour in cells:
        rgb[row * side : (row + 1) * side, column * side : (column + 1) * side] = colour
    return rgb


def white_boxes(folder, size, boxes):
    rgb = np.zeros((*size[::-1], 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        rgb[y1:y2, x1:x2] = 255
    Image.fromarray(rgb).save(folder / "scene.png")
    table = pd.DataFrame(boxes, columns=CORNERS).assign(picture=0, label="patch")
    return BoxSet(list_pictures(folder / "scene.png"), table, ("patch",))
