"""Find where the rules apply in C++ and CUDA sources."""
