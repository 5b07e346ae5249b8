"""Hugging Face checkpoints and PEFT adapters, as lazy models in GGML's names and layout."""
