# For DROID's arm: seven joints and a gripper, 15 steps at a time.
model: pi05
weights: lerobot/pi05_droid
max_concurrent_requests: 64
model_kwargs: {action_horizon: 15, action_dim: 8}
node_groups:
  - {node_names: [vit_encoder, LLM], ranks: [0]}
