"""The shift-aware method. `_calibrator` is the way in."""
