# A whole copy on each of two GPUs. A request goes to the one that is idler or has its prefix.
model: llama
node_groups:
  - {node_names: [LLM], ranks: [0, 1]}
