# The encoder is a second worker on the same GPU, so replies go on while it reads a picture.
model: qwen3_vl
node_groups:
  - {node_names: [LLM], ranks: [0]}
  - {node_names: [vit_encoder], ranks: [1]}
rank_devices: {1: 0}
