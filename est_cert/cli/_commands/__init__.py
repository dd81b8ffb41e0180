"""What each command does with its given flags. One that is left out takes Python's default."""
