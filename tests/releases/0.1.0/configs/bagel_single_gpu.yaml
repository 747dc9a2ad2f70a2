model: bagel
max_seq_len: 32768
node_groups:
  - {node_names: [vit_encoder, vae_encoder, LLM, vae_decoder], ranks: [0]}
