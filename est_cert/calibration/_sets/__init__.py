"""Prediction sets, which are fitted beside a calibrator."""
