# Two GPUs each hold half of the layers' weights and half of the cache.
model: llama
# The family's default checkpoint has 9 heads, which two ranks cannot divide.
weights: HuggingFaceTB/SmolLM2-1.7B-Instruct
node_groups:
  - {node_names: [LLM], ranks: [0, 1], tp_size: 2}
