"""Datasets, evaluation, training, fine-tuning and export of captioning models."""
