"""The tools on this machine: CUDA toolkits, host compilers, torch and NVIDIA's wheels."""
