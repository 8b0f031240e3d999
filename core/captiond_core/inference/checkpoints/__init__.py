"""Finding, downloading and validating a model's files."""
