"""int8 matrix multiplication. Each output row depends only on its input row, not on the batch.

Transformers have a few outlier channels, which cause most of the int8 quantization error. So the
residual stream is kept in a rotated basis, with the rotation folded into the adjacent weights.
The rotation spreads the outliers over all channels and makes each normalized row nearly Gaussian,
so one static scale suffices, without calibration data or a pass to find the range.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.onnx.graph import MICROSOFT_DOMAIN, OMITTED_INPUT, Graph, Value

Matrix = NDArray[np.float64]

_CLIP_SIGMAS = 4.0  # nearly minimizes the 8-bit quantization error of a unit Gaussian
_ZERO_POINT = np.uint8(128)
_BLOCK_SIZE = 64  # the number of weights that share a scale
_EPSILON = 1e-12


def build_rotation(size: int) -> Matrix:
    """Return a seeded random rotation about the all-ones axis, which commutes with LayerNorm."""
    bases = np.random.RandomState(0).standard_normal((2, size, size))
    bases[:, :, 0] = 1
    source_basis, target_basis = np.linalg.qr(bases).Q
    return np.asarray(source_basis @ target_basis.T)


def build_head_rotation(num_heads: int, head_dim: int) -> Matrix:
    """Return a rotation within each head, which commutes with attention's weighted sum."""
    return np.asarray(np.kron(np.eye(num_heads), build_rotation(head_dim)), np.float64)


@dataclass(frozen=True)
class MatMulBuilder:
    """Adds the nodes for `x @ weight`: in int8, or in float32 if `build_config.int8` is false."""

    graph: Graph
    build_config: BuildConfig
    for_openvino: bool = False
    for_webgpu: bool = False  # WebGPU has an int8 kernel only for block quantization
    use_uint8_weights: bool = False  # their kernels are slower, but never overflow

    def add_float_matmul(self, x: Value, weight: Matrix) -> Value:
        return self.graph.add_node("MatMul", x, weight)

    def add_static_quant_matmul(self, x: Value, weight: Matrix) -> Value:
        """Quantize `x` at a fixed scale. This is fastest, but needs rotated, unit-variance rows."""
        if not self.build_config.int8 or self.for_webgpu:
            return self.add_block_quant_matmul(x, weight)
        return self._add_quantized_matmul(x, weight, input_limit=_CLIP_SIGMAS)

    def add_dynamic_quant_matmul(self, x: Value, weight: Matrix) -> Value:
        """Scale each row of `x` by its maximum magnitude, so that rows may have any range."""
        if not self.build_config.int8 or self.for_webgpu:
            return self.add_block_quant_matmul(x, weight)
        add_node = self.graph.add_node
        row_max = add_node("Max", add_node("ReduceMax", add_node("Abs", x), [-1]), _EPSILON)
        return add_node(
            "Mul",
            self._add_quantized_matmul(add_node("Div", x, row_max), weight, input_limit=1.0),
            row_max,
        )

    def add_block_quant_matmul(self, x: Value, weight: Matrix) -> Value:
        """Quantize in blocks, which is most accurate for rows with outliers. ONNX Runtime only."""
        if not self.build_config.int8 or len(weight) % _BLOCK_SIZE:
            return self.add_float_matmul(x, weight)
        in_features, out_features = weight.shape
        quantized_weights, scales = quantize_weights(
            weight.T.reshape(out_features, -1, _BLOCK_SIZE), axis=2, limit=127
        )
        return self.graph.add_node(
            "MatMulNBits",
            *(x, quantized_weights.view(np.uint8) + _ZERO_POINT, scales),
            K=in_features,
            N=out_features,
            bits=8,
            block_size=_BLOCK_SIZE,
            accuracy_level=4,
            domain=MICROSOFT_DOMAIN,
        )

    def _add_quantized_matmul(self, x: Value, weight: Matrix, *, input_limit: float) -> Value:
        add_node = self.graph.add_node
        input_scale = input_limit / 127
        x = add_node("QuantizeLinear", x, input_scale, _ZERO_POINT)
        limit = 127 if self.use_uint8_weights else self.build_config.max_quantized_weight
        quantized_weights, scales = quantize_weights(weight, axis=0, limit=limit)
        if self.for_openvino:  # OpenVINO fuses these three nodes into its int8 kernel
            x = add_node("DequantizeLinear", x, input_scale, _ZERO_POINT)
            return add_node(
                "MatMul", x, add_node("DequantizeLinear", quantized_weights, scales, axis=1)
            )
        weight_input: NDArray[Any] = quantized_weights
        weight_zero_point: np.uint8 | Value = OMITTED_INPUT
        if self.use_uint8_weights:
            weight_input = quantized_weights.view(np.uint8) + _ZERO_POINT
            weight_zero_point = _ZERO_POINT
        inputs = (x, weight_input, input_scale, scales, _ZERO_POINT, weight_zero_point)
        return add_node("MatMulIntegerToFloat", *inputs, domain=MICROSOFT_DOMAIN)


def quantize_weights(weight: Matrix, *, axis: int, limit: int) -> tuple[NDArray[np.int8], Matrix]:
    """Return int8 weights in [-`limit`, `limit`], and their scales, shared along `axis`."""
    scales = np.maximum(np.abs(weight).max(axis=axis, keepdims=True), _EPSILON) / limit
    scaled_weight = weight / scales
    return np.round(scaled_weight, out=scaled_weight).astype(np.int8), scales.squeeze(axis)
