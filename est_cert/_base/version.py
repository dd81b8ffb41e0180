VERSION = "0.3.0"
"""The release of est_cert."""
