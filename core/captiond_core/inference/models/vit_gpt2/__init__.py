"""A ViT encoder with a GPT-2 decoder, run from the graphs of `captiond export`."""
