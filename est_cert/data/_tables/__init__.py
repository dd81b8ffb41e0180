"""Users' tables: of predictions, of labels and of class names."""
