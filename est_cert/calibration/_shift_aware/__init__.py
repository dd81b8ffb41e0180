"""The shift-aware method. `_calibrator` is the way in, and docs/shift.md the overview."""
