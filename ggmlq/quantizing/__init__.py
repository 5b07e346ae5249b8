"""The public functions, and the reports that they return."""
