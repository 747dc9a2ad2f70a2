model: orpheus
node_groups:
  - {node_names: [LLM, snac_decoder], ranks: [0]}
