# Each GPU holds half of the experts whole, and half of every attention layer.
model: qwen3_moe
node_groups:
  - node_names: [LLM]
    ranks: [0, 1]
    tp_size: 2
    ep_config: {parallel: ep}
