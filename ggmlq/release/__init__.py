"""The parts of a release: its targets, its files' names, what is finished, and its card."""
