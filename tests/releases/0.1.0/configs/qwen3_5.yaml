model: qwen3_5
node_groups:
  - {node_names: [vit_encoder, LLM], ranks: [0]}
