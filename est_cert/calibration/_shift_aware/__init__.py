"""The shift-aware method. `_calibrator` is the way in, and docs/degraded.md the overview."""
