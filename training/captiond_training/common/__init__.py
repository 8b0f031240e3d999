"""Code shared by training and fine-tuning."""
