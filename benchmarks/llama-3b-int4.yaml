# llama-3b.yaml as a checkpoint with 4-bit GPTQ weights in groups of 128.
model: llama
weights: random:benchmarks/models/llama-3b-int4
resources:
  kv_cache: {max_num_pages: 12288}
