# A plan keeps a GPU busy for seconds, so here it has its own and delays no rollout.
model: vjepa2_ac
ws_per_message_deflate: false
node_groups:
  - {node_names: [video_encoder, predictor, rollout_predictor], ranks: [0]}
  - {node_names: [ac_predictor_mpc, mpc_scorer], ranks: [1]}
