# A Llama of Orpheus's size with random weights, and Orpheus's default sampling.
model: llama
weights: random:benchmarks/models/llama-3b
resources:
  # 21 GiB, which leaves the rest of the card to the baseline.
  kv_cache: {max_num_pages: 12288}
