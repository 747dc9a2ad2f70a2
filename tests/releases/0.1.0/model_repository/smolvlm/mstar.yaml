model: smolvlm
gpu_memory_fraction: 0.25
