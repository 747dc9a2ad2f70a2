# Prompts and the codec run on one GPU, which leaves the other to do nothing but write codes.
model: orpheus
node_groups:
  - {node_names: [LLM], ranks: [0], graph_walks: [prefill]}
  - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
  - {node_names: [snac_decoder], ranks: [0], graph_walks: [snac_chunk]}
