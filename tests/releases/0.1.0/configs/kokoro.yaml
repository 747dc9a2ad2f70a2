model: kokoro
node_groups:
  - {node_names: [text_encoder, decoder], ranks: [0]}
# On a GPU the first sentence compiles kernels.
warmup_requests:
  - {text: "wˈɔːm", model_kwargs: {phonemes: true}}
