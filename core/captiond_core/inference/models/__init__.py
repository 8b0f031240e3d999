"""One package for each model architecture."""
