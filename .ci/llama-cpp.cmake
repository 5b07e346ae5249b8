# llama-cpp-python turns this on but never loads it, and it is nearly half of the compile time.
set(LLAMA_BUILD_COMMON OFF)
# libmtmd only builds graphs for ggml to run, so optimizing it would gain nothing.
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL target_compile_options mtmd PRIVATE -O0)
