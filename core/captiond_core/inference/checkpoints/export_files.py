"""The files that `captiond export` adds to a model directory."""

EXPORT_REPORT = "export.json"  # written last, so its presence means that the graphs are complete

TRAINED_GRAPHS = {name: f"captiond-{name}.onnx" for name in ("encode", "begin", "step")}
OPENVINO_GRAPH = "captiond-encode-openvino.onnx"  # int8 in QDQ format, which OpenVINO fuses

# The paths from which Transformers.js loads a model with dtype q8.
VIT_GRAPH = "onnx/encoder_model_quantized.onnx"
GPT2_GRAPH = "onnx/decoder_model_merged_quantized.onnx"

ALL_GRAPHS = (*TRAINED_GRAPHS.values(), OPENVINO_GRAPH, VIT_GRAPH, GPT2_GRAPH)
