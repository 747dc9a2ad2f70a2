model: whisper
node_groups:
  - {node_names: [audio_encoder, decoder], ranks: [0]}
