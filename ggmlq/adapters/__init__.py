"""Steps that turn one lazy model into another."""
