"""Any other architecture that transformers supports. Requires the transformers extra."""
