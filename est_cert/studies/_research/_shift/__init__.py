"""The study of "Uncertainty for Deep Image Classifiers on Out-of-Distribution Data"."""
