"""The encoders of images and sound, which llama.cpp reads from a second file, the projector."""
