"""SmolVLM, built from its safetensors: as ONNX graphs on a CPU, and with torch on a GPU."""
