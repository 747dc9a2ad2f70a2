# Two GPUs divide the language model, and each has a copy of the encoder.
model: qwen3_5_moe
node_groups:
  - {node_names: [LLM], ranks: [0, 1], tp_size: 2}
  - {node_names: [vit_encoder], ranks: [0, 1]}
