"""`verify`: proof that a GGUF file is the model of a checkpoint."""
