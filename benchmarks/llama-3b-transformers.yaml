# llama-3b.yaml, run through transformers' modules.
model: transformers
weights: random:benchmarks/models/llama-3b
resources:
  kv_cache: {max_num_pages: 12288}
