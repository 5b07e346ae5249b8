# llama-cpp-python turns this on but never loads it, and it is nearly half of the compile time.
set(LLAMA_BUILD_COMMON OFF)
