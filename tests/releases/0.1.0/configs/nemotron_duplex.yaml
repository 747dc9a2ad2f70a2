# For an 80 GB card. Each call holds about 0.9 GB, of which 0.7 GB grows with max_session_s.
model: nemotron_duplex
max_concurrent_requests: 48
model_kwargs: {max_session_s: 120}
run_ahead: false
ws_per_message_deflate: false
node_groups:
  - {node_names: [conformer_encoder, nano_llm, eartts_talker, audio_codec], ranks: [0]}
