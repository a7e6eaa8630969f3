"""The inference service: prompts in, sampled ids with their log-probabilities out."""
