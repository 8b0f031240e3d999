"""Token selection: beam search, logits processors, stopping criteria and reranking."""
