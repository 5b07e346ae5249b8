"""What is known about each family of models."""
