"""From a runtime's model back to a checkpoint."""
