VERSION = "0.2.0"
"""The release of est_cert."""
