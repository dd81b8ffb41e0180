"""Reading and rewriting a network."""
