"""Corrections, their archived original images, and the training-set export."""
