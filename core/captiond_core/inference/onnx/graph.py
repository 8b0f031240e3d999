"""A minimal builder for ONNX graphs: `y = graph.add_node("Add", x, bias)`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

MICROSOFT_DOMAIN = "com.microsoft"
OMITTED_INPUT = ""  # ONNX's name for an omitted optional input
_MAX_INLINE_BYTES = 1024  # shapes and axes must be inline for shape inference to read them
_ALIGNMENT_BYTES = 4096

Value = str  # the name of a tensor in the graph


class Graph:
    """Large constants are appended to an external data file as they are added, to save memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._weights_path = path.with_suffix(".weights")
        self._weights_path.touch()
        self._graph = onnx.GraphProto(name=path.stem)

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_output(self, value: Value, name: str | None = None) -> None:
        if name:
            [value] = self.add_multi_output_node("Identity", value, outputs=[name])
        self._graph.output.append(
            helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None)
        )

    def add_constant(self, values: ArrayLike) -> Value:
        array = np.asarray(values)
        if array.dtype.kind not in "iu":
            array = array.astype(np.float32)
        name = f"constant{len(self._graph.initializer)}"
        if array.nbytes <= _MAX_INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        with self._weights_path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            external_data = {"location": self._weights_path.name, "offset": file.tell()}
            external_data["length"] = file.write(array.tobytes())
        tensor = self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        for key, value in external_data.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def add_node(self, op_type: str, *inputs: ArrayLike, **attributes: Any) -> Value:
        """Add a node with one output. An input that is not a tensor's name becomes a constant."""
        return self.add_multi_output_node(op_type, *inputs, outputs=1, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, *inputs: ArrayLike, outputs: int | list[Value], **attributes: Any
    ) -> list[Value]:
        """`outputs` is either the names of the outputs or their count."""
        name = f"{op_type}{len(self._graph.node)}"
        if isinstance(outputs, int):
            outputs = [f"{name}.{index}" for index in range(outputs)]
        input_names = [
            operand if isinstance(operand, str) else self.add_constant(operand)
            for operand in inputs
        ]
        self._graph.node.append(helper.make_node(op_type, input_names, outputs, name, **attributes))
        return outputs

    def save(self, *, embed_weights: bool = False) -> None:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT_DOMAIN, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
        if embed_weights:
            onnx.load_external_data_for_model(model, str(self._path.parent))
            self._weights_path.unlink()
        self._path.write_bytes(model.SerializeToString())
