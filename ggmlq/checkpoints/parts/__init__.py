"""What several families of checkpoints share."""
