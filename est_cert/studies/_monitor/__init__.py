"""Watching a deployed model over a stream of unlabelled batches."""
