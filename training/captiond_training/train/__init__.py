"""Training of an encoder-decoder captioner on TensorFlow. Requires the train extra."""
