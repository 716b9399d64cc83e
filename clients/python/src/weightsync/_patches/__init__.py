"""The two passes over a model, comparing and summing, which run where its tensors are."""
