model: llama
node_groups:
  - {node_names: [LLM], ranks: [0]}
