"""Converting a Hugging Face checkpoint to a runtime's model. `opening.py` is the way in."""
