"""Building, quantizing, caching and running ONNX graphs."""
