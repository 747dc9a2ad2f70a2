# Prompts, text and pictures each have a GPU.
model: bagel
max_seq_len: 32768
node_groups:
  - {node_names: [vit_encoder, vae_encoder], ranks: [0]}
  - {node_names: [LLM], ranks: [0], graph_walks: [prefill_text, prefill_vit, prefill_vae]}
  - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
  - {node_names: [LLM, vae_decoder], ranks: [2], graph_walks: [image_gen]}
