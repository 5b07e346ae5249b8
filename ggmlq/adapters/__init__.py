"""LoRA adapters: reading them, merging them into a model, and writing one as a GGUF file."""
