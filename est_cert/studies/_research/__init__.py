"""The papers' reruns, the field test, and the engine that runs their tasks."""
