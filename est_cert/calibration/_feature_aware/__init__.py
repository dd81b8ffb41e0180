"""The feature-aware method. `_calibrator` is the way in, and docs/fix.md the overview."""
