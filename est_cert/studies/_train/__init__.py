"""Training or fine-tuning a network, and calibrating it, as one job."""
