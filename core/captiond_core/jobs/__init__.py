"""Job and item state transitions. No other package writes the `jobs` and `items` tables."""
