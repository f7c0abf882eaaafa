"""Times engines on one model, each in its own process, in turns."""
