"""Caption generation: the backend interface, its local engine and the model runners."""
