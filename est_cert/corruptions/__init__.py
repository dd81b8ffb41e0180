"""Seeded image corruptions, for batches of any size, without Keras.

The formulas and constants are those of Hendrycks and Dietterich, "Benchmarking Neural Network
Robustness to Common Corruptions and Perturbations", plus rotation and translation. Below 85 px on
the shorter side the constants are CIFAR-10-C's, and from there on ImageNet-C's. Lengths, such as a
blur's radius, follow the image's size.

Figures are not comparable digit for digit with those on the published sets, which
`est_cert.data.read_published_corruption` reads:

- Frost uses a generated texture, and not photographs.
- Results are rounded, not truncated, and are not saved as JPEG, as ImageNet-C was.
- JPEG compression is OpenCV's, and the motion kernel of motion blur and snow is our own.
- Shot noise draws from a table of Poisson quantiles, and all random draws differ.
- Saturation leaves a grey image unchanged.
"""

from est_cert.corruptions._catalogue import FAMILIES, NAMES, corrupt, family_of

__all__ = ["FAMILIES", "NAMES", "corrupt", "family_of"]
