"""Reading what people type, or save from an editor."""
