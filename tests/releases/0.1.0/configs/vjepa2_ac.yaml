model: vjepa2_ac
# Latents hardly compress, and trying takes longer than computing them.
ws_per_message_deflate: false
node_groups:
  - node_names: [video_encoder, predictor, rollout_predictor, ac_predictor_mpc, mpc_scorer]
    ranks: [0]
