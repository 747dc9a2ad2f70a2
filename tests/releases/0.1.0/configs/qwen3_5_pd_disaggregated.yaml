# Prompts run on one GPU and replies on another. The recurrent state moves with the cache.
model: qwen3_5
node_groups:
  - {node_names: [vit_encoder, LLM], ranks: [0], graph_walks: [prefill]}
  - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
