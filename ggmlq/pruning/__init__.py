"""From a recipe's prunings to edits: what is pruned, whether that loads, and what stays."""
