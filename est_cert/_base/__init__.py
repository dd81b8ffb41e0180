"""Shared and private: checks of inputs, files, the saved format, progress. No Keras."""
