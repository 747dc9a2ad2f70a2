# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3-ASR-1.7B.
Qwen3ASR:
  random:
    config.json:
      model_type: qwen3_asr
      audio_config: &audio_config
        d_model: 1024
        encoder_layers: 24
        encoder_attention_heads: 16
        encoder_ffn_dim: 4096
        output_dim: 2048
        num_mel_bins: 128
        downsample_hidden_size: 480
        activation_function: gelu
        n_window: 50
        n_window_infer: 800
      text_config:
        model_type: qwen3
        vocab_size: 151936
        hidden_size: 2048
        intermediate_size: 6144
        num_hidden_layers: 28
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 128
        max_position_embeddings: 65536
        rope_parameters:
          rope_type: default
          rope_theta: 1000000
      audio_token_id: 151930
      eos_token_id: [151934, 151935]
      pad_token_id: 151935
      tie_word_embeddings: true
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: &special_tokens [
        <|audio_start|>, <|audio_pad|>, <|audio_end|>, <asr_text>, <|im_start|>, <|endoftext|>,
        <|im_end|>,
      ]

  tiny:
    config.json:
      model_type: qwen3_asr
      audio_config:
        <<: *audio_config
        d_model: 128
        encoder_layers: 2
        encoder_attention_heads: 2
        encoder_ffn_dim: 192
        output_dim: 96
        downsample_hidden_size: 8
      text_config:
        model_type: qwen3
        vocab_size: 512
        hidden_size: 96
        intermediate_size: 160
        num_hidden_layers: 2
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 64
        max_position_embeddings: 4096
        rope_parameters:
          rope_type: default
          rope_theta: 1000000
      audio_token_id: 506
      eos_token_id: [510, 511]
      pad_token_id: 511
      tie_word_embeddings: true
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens
