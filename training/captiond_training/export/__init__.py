"""ONNX export for the workers, for Transformers.js and for a static web page."""
