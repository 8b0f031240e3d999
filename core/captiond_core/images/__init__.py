"""Format detection, decoding and rendering of images."""
