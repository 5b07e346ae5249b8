"""A safetensors destination: from a runtime's model back to a checkpoint."""
