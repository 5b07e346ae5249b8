"""`inspect`, `compare` and `open_model`: looking at models without writing any."""
