"""Every format goes out here: see the table in _formats.py."""
