Transformers:
  tiny:
    toy_tokenizer: {vocab_size: 512, special_tokens: ["<|end|>"]}
    config.json:
      model_type: gemma2
      vocab_size: 512
      hidden_size: 128
      intermediate_size: 256
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 64
      max_position_embeddings: 2048
      sliding_window: 32
      eos_token_id: 511
