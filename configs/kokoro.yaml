model: kokoro
node_groups:
  - {node_names: [text_encoder, decoder], ranks: [0]}
