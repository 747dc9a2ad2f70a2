model: whisper
weights: openai/whisper-tiny
node_groups:
  - {node_names: [audio_encoder, decoder], ranks: [0]}
