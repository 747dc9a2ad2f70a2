model: pi05
max_concurrent_requests: 64
node_groups:
  - {node_names: [vit_encoder, LLM], ranks: [0]}
