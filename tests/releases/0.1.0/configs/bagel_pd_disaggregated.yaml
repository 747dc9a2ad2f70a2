# One GPU does nothing but write text, so neither prompts nor pictures hold a reply up.
model: bagel
max_seq_len: 32768
node_groups:
  - {node_names: [vit_encoder, vae_encoder, vae_decoder], ranks: [0]}
  - {node_names: [LLM], ranks: [0], graph_walks: [prefill_text, prefill_vit, prefill_vae, image_gen]}
  - {node_names: [LLM], ranks: [1], graph_walks: [decode]}
