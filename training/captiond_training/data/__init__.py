"""Dataset readers, train and validation splits, and the feature cache."""
