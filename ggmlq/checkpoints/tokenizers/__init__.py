"""A checkpoint's tokenizer files, as GGUF's keys."""
