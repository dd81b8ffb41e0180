"""The field test: calibrators under natural shift, on batches as people really have them."""
