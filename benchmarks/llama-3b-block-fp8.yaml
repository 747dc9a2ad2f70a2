# llama-3b.yaml as a checkpoint with FP8 weights in blocks of 128 x 128.
model: llama
weights: random:benchmarks/models/llama-3b-block-fp8
resources:
  kv_cache: {max_num_pages: 12288}
