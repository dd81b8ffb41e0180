"""Running a network over images, and checking what it gives."""
