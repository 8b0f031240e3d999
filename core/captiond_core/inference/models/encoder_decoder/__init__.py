"""The models from `captiond train`: a frozen image encoder and a word-level decoder."""
