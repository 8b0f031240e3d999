"""Public request and response models. No SQL and no file system access."""
