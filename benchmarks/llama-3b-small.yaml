# The 3B Llama within 14 GB, with room for 64 requests of 640 tokens. It compiles no FlashInfer.
model: llama
weights: random:benchmarks/models/llama-3b
max_concurrent_requests: 64
resources:
  kv_cache: {max_num_pages: 2700}
  attn: {backend: triton}
