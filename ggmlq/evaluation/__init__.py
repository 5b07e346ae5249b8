"""`evaluate`: measuring what quantized files have lost, by running them."""
