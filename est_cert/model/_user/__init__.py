"""Opening users' models, and feeding them image files."""
