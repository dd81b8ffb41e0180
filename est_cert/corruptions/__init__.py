"""Seeded image corruptions, for batches of any size, without Keras.

The formulas and constants are those of Hendrycks and Dietterich, "Benchmarking Neural Network
Robustness to Common Corruptions and Perturbations", plus rotation and translation.
"""

from est_cert.corruptions._catalogue import FAMILIES, NAMES, corrupt, family_of

__all__ = ["FAMILIES", "NAMES", "corrupt", "family_of"]
