"""A model as metadata, and tensors that hand out pieces on demand."""
