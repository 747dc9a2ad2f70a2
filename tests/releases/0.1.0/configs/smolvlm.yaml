model: smolvlm
node_groups:
  - {node_names: [vit_encoder, LLM], ranks: [0]}
