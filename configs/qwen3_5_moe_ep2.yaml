# Each of two GPUs holds half of the experts and of attention, and a copy of the encoder.
model: qwen3_5_moe
node_groups:
  - {node_names: [LLM], ranks: [0, 1], tp_size: 2, ep_config: {parallel: ep}}
  - {node_names: [vit_encoder], ranks: [0, 1]}
