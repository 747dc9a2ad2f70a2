model: whisper
weights: openai/whisper-tiny
gpu_memory_fraction: 0.25
