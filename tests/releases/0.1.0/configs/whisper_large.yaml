model: whisper_large
model_kwargs: {parallel_windows: 32}
node_groups:
  - {node_names: [audio_encoder, decoder], ranks: [0]}
