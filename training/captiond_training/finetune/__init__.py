"""Fine-tuning of a pretrained model on PyTorch. Requires the transformers extra."""
