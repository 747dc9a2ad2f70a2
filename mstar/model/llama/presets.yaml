# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of SmolLM2-135M.
Llama:
  random:
    config.json:
      model_type: llama
      architectures: [LlamaForCausalLM]
      vocab_size: 49152
      hidden_size: 576
      intermediate_size: 1536
      num_hidden_layers: 30
      num_attention_heads: 9
      num_key_value_heads: 3
      max_position_embeddings: 8192
      rms_norm_eps: 1.0e-05
      rope_theta: 100000
      tie_word_embeddings: true
      eos_token_id: 49151
    toy_tokenizer:
      vocab_size: 49152
      special_tokens: [<|end|>]

  tiny:
    config.json: &config
      model_type: llama
      architectures: [LlamaForCausalLM]
      vocab_size: 512
      hidden_size: 96
      intermediate_size: 160
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 64
      max_position_embeddings: 4096
      eos_token_id: 511
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]

# The sizes of Qwen2.5-0.5B.
Qwen2:
  random:
    config.json: &config_2
      model_type: qwen2
      architectures: [Qwen2ForCausalLM]
      vocab_size: 151936
      hidden_size: 896
      intermediate_size: 4864
      num_hidden_layers: 24
      num_attention_heads: 14
      num_key_value_heads: 2
      max_position_embeddings: 32768
      rope_theta: 1000000
      tie_word_embeddings: true
      eos_token_id: 151935
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: [<|end|>]

  tiny:
    config.json:
      <<: *config
      model_type: qwen2
      architectures: [Qwen2ForCausalLM]
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]

# The sizes of Qwen3-0.6B.
Qwen3:
  random:
    config.json:
      <<: *config_2
      model_type: qwen3
      architectures: [Qwen3ForCausalLM]
      hidden_size: 1024
      intermediate_size: 3072
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      head_dim: 128
      max_position_embeddings: 40960
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: [<|end|>]

  tiny:
    config.json:
      <<: *config
      model_type: qwen3
      architectures: [Qwen3ForCausalLM]
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]
