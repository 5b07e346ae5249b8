"""Running models in llama.cpp, to calibrate and to evaluate them."""
