model: benchmarks.free_model:Free
weights: tiny
