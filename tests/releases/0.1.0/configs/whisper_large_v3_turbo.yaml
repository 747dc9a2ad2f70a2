model: whisper_large_v3_turbo
model_kwargs: {parallel_windows: 32}
# Accepted for configs that carry it; this engine always plans a step ahead.
knobs: {pre_plan: false}
node_groups:
  - {node_names: [audio_encoder, decoder], ranks: [0]}
