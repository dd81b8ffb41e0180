"""Every model format and backbone comes in here. See the table in formats.py."""
