"""The feature-aware method. `_calibrator` is the way in, and docs/shift.md the overview."""
