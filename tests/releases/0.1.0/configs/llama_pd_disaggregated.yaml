# Prompts run on one GPU and replies on another, so a long prompt never delays a stream.
model: llama
node_groups:
  - {node_names: [LLM], ranks: [0], graph_walks: [prefill]}
  - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
