# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Orpheus 3B and snac_24khz.
Orpheus:
  random:
    config.json: &config
      model_type: llama
      architectures: [LlamaForCausalLM]
      vocab_size: 156940
      hidden_size: 3072
      intermediate_size: 8192
      num_hidden_layers: 28
      num_attention_heads: 24
      num_key_value_heads: 8
      head_dim: 128
      max_position_embeddings: 131072
      rms_norm_eps: 1.0e-05
      rope_theta: 500000
      rope_scaling:
        rope_type: llama3
        factor: 32.0
        low_freq_factor: 1.0
        high_freq_factor: 4.0
        original_max_position_embeddings: 8192
      tie_word_embeddings: true
    snac/config.json: &snac_config
      sampling_rate: 24000
      encoder_dim: 48
      encoder_rates: [2, 4, 8, 8]
      decoder_dim: 1024
      decoder_rates: [8, 8, 4, 2]
      attn_window_size: null
      codebook_size: 4096
      codebook_dim: 8
      vq_strides: [4, 2, 1]
      noise: true
      depthwise: true
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]

  tiny:
    config.json:
      <<: *config
      hidden_size: 96
      intermediate_size: 160
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 64
      max_position_embeddings: 4096
    snac/config.json:
      <<: *snac_config
      encoder_dim: 2
      decoder_dim: 64
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]
