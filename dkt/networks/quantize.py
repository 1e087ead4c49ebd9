"""Rewriting a converted network so that its matrix products are of 8-bit integers.

Weights get a scale for each column. Activations get theirs as the network runs, from the one image
that it has, so nothing is calibrated and no image sways another. The result has only standard
operators, in the patterns that onnxruntime fuses. Stores name this recipe ``int8``: one that gave
other features would need another name.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from dkt.networks.export import OPSET
from dkt.networks.run import open_session

_LEAST_SIDE = 64  # of a matrix that is worth it
_MOST = 127


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (inputs, outputs) `weights` as int8, and the scale of each column.

    Without VNNI, x86 adds the products of each two neighbouring inputs in 16 bits, and saturates.
    No such pair of weights sums to over 128 here, and 255 * 128 fits, so every processor gets the
    same integers. That keeps more than half of the bit that limiting each weight to 64 would cost.
    """
    pairs = np.add.reduceat(weights, np.arange(0, len(weights), 2))
    largest = np.maximum(np.abs(weights).max(axis=0), np.abs(pairs).max(axis=0))
    scales = np.where(largest > 1e-30, largest / _MOST, 1).astype(np.float32)
    return np.rint(weights / scales).astype(np.int8), scales


def quantize(network: bytes) -> bytes:
    """Return the file in int8; nothing if most of its weights are not in matrix products."""
    model = _folded(network)
    graph = _Graph(model.graph)
    layers = [node for node in graph.nodes if graph.is_layer(node)]
    if 2 * sum(graph.constants[node.input[1]].nbytes for node in layers) < model.ByteSize():
        return b""
    for node in graph.nodes:
        if graph.is_layer(node):
            graph.add_layer(node)
        elif node.op_type == "MatMul" and graph.feeds_softmax(node):
            graph.add_scores(node)
        elif node.output[0] not in graph.made:
            graph.new.append(node)
    graph.finish()
    del model.opset_import[:]
    model.opset_import.add(version=OPSET)
    return model.SerializeToString()


def _folded(network: bytes) -> onnx.ModelProto:
    """Return it with all that does not depend on the image worked out."""
    with tempfile.TemporaryDirectory() as folder:
        open_session(network, 1, folded=(file := Path(folder, "folded.onnx")))
        return onnx.load(file)


class _Graph:
    """A graph's `nodes` and `constants`, and the `new` nodes that are to replace them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list(graph.node)
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)
        self.new: list[NodeProto] = []
        self.made: set[str] = set()

    def is_layer(self, node: NodeProto) -> bool:
        """Whether it is a product with a large matrix of weights."""
        weights = self.constants.get(node.input[1]) if node.op_type == "MatMul" else None
        return weights is not None and weights.ndim == 2 and min(weights.shape) >= _LEAST_SIDE

    def feeds_softmax(self, node: NodeProto) -> bool:
        """Whether it is the product of an attention's queries and keys."""
        return [reader.op_type for reader in self.readers[node.output[0]]] == ["Softmax"]

    def add_layer(self, node: NodeProto) -> None:
        """Add ``(x @ weights + bias) * gain`` as one product, with as much of that as follows."""
        weights, scales = round_weights(self.constants[node.input[1]])
        bias, result = self._then("Add", node.output[0], len(scales))
        gain, result = self._then("Mul", result, len(scales))
        x, x_scale, x_zero = self._bytes(node.input[0])
        sums = self._add("MatMulInteger", x, self._constant(weights), x_zero)
        scale = self._add("Mul", x_scale, self._constant(scales * gain))
        product = self._add("Mul", self._add("Cast", sums, to=onnx.TensorProto.FLOAT), scale)
        self._add("Add", product, self._constant(bias * gain), to_name=result)

    def add_scores(self, node: NodeProto) -> None:
        """Add ``queries @ keys``."""
        q, q_scale, q_zero = self._moved(node.input[0], self._bytes)
        k, k_scale, _ = self._moved(node.input[1], self._signed)
        sums = self._add("MatMulInteger", q, k, q_zero)
        floats = self._add("Cast", sums, to=onnx.TensorProto.FLOAT)
        self._add("Mul", floats, self._add("Mul", q_scale, k_scale), to_name=node.output[0])

    def finish(self) -> None:
        """Put in the graph those of the new nodes and constants that its outputs need."""
        needed, kept = {each.name for each in self.graph.output}, []
        for node in reversed(self.new):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        del self.graph.node[:], self.graph.initializer[:], self.graph.value_info[:]
        self.graph.node.extend(reversed(kept))
        for name in sorted(needed & self.constants.keys()):
            self.graph.initializer.append(numpy_helper.from_array(self.constants[name], name))

    def _then(self, operator: str, name: str, width: int) -> tuple[np.ndarray, str]:
        """Return the vector with which `operator` alone takes `name` further, and the result."""
        if [reader.op_type for reader in self.readers[name]] == [operator]:
            (reader,) = self.readers[name]
            for values in map(self.constants.get, reader.input):
                if values is not None and values.shape == (width,):
                    return values, reader.output[0]
        return np.full(width, operator == "Mul", np.float32), name

    def _bytes(self, name: str) -> list[str]:
        """Return the names of a tensor as uint8, of its scale, and of its zero."""
        names = [f"{name}/{part}" for part in ("bytes", "scale", "zero")]
        if names[0] not in self.made:
            self.made.add(names[0])
            self.new.append(onnx.helper.make_node("DynamicQuantizeLinear", [name], names))
        return names

    def _signed(self, name: str) -> list[str]:
        """The same as int8 from -64 to 64, of which no pair can saturate."""
        largest = self._add("ReduceMax", self._add("Abs", name), keepdims=0)
        scale = self._add("Mul", largest, self._constant(np.array(1 / 64, np.float32)))
        zero = self._constant(np.array(0, np.int8))
        return [self._add("QuantizeLinear", name, scale, zero), scale, zero]

    def _moved(self, name: str, rounding: Callable[[str], list[str]]) -> list[str]:
        """Return ``rounding(name)``, but round before it is transposed or scaled: less work."""
        node = self.makers.get(name, NodeProto())
        if node.op_type == "Transpose":
            values, scale, zero = self._moved(node.input[0], rounding)
            order = {each.name: each.ints for each in node.attribute}
            return [self._add("Transpose", values, **order), scale, zero]
        if node.op_type == "Mul" and np.shape(self.constants.get(node.input[1], [])) == ():
            values, scale, zero = self._moved(node.input[0], rounding)
            return [values, self._add("Mul", scale, node.input[1]), zero]
        return rounding(name)

    def _constant(self, values: np.ndarray) -> str:
        self.constants[name := f"int8/constant{len(self.constants)}"] = values
        return name

    def _add(self, operator: str, *inputs: str, to_name: str = "", **attributes: Any) -> str:
        self.made.add(name := to_name or f"int8/{operator}{len(self.new)}")
        self.new.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name
