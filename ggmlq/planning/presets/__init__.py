"""llama-quantize's presets."""
