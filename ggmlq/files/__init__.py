"""File formats. They know bytes, and nothing of presets."""
