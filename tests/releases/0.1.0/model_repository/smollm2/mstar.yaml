model: llama
weights: HuggingFaceTB/SmolLM2-135M-Instruct
gpu_memory_fraction: 0.25
