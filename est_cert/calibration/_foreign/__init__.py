"""The detector of images of no class, which is fitted beside a calibrator."""
