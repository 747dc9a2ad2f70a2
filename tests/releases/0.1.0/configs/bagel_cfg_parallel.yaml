# Each of guidance's three sequences has a GPU. Text to image uses only the first two.
model: bagel
max_seq_len: 32768
node_groups:
  - {node_names: [vit_encoder, vae_encoder, LLM, combine_cfg, vae_decoder], ranks: [0]}
  - {node_names: [LLM_cfg_text], ranks: [1]}
  - {node_names: [LLM_cfg_img], ranks: [2]}
