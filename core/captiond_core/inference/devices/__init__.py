"""CPU and GPU detection and selection."""
