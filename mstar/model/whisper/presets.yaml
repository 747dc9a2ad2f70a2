# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of whisper-small.
Whisper:
  random:
    config.json: &config
      model_type: whisper
      vocab_size: 51865
      d_model: 768
      encoder_layers: 12
      encoder_attention_heads: 12
      encoder_ffn_dim: 3072
      decoder_layers: 12
      decoder_attention_heads: 12
      decoder_ffn_dim: 3072
      num_mel_bins: 80
      max_source_positions: 1500
      max_target_positions: 448
      activation_function: gelu
      median_filter_width: 7
      tie_word_embeddings: true
    generation_config.json: &generation_config
      decoder_start_token_id: 50356
      eos_token_id: 50355
      no_timestamps_token_id: 50363
      prev_sot_token_id: 50361
      lang_to_id:
        <|en|>: 50357
        <|fr|>: 50358
      task_to_id:
        translate: 50359
        transcribe: 50360
      suppress_tokens: [50356, 50357, 50358, 50359, 50360, 50361, 50362, 50363]
      begin_suppress_tokens: null
      max_initial_timestamp_index: 50
      alignment_heads: null
      language: null
      task: null
      forced_decoder_ids: null
    toy_tokenizer:
      vocab_size: 50364
      special_tokens: &special_tokens [
        <|endoftext|>, <|startoftranscript|>, <|en|>, <|fr|>, <|translate|>, <|transcribe|>,
        <|startofprev|>, <|nospeech|>, <|notimestamps|>,
      ]

  tiny: &tiny
    config.json:
      <<: *config
      vocab_size: 2013
      d_model: 128
      encoder_layers: 2
      encoder_attention_heads: 2
      encoder_ffn_dim: 512
      decoder_layers: 2
      decoder_attention_heads: 2
      decoder_ffn_dim: 512
    generation_config.json:
      <<: *generation_config
      decoder_start_token_id: 504
      eos_token_id: 503
      no_timestamps_token_id: 511
      prev_sot_token_id: 509
      lang_to_id:
        <|en|>: 505
        <|fr|>: 506
      task_to_id:
        translate: 507
        transcribe: 508
      suppress_tokens: [504, 505, 506, 507, 508, 509, 510, 511]
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens

# The sizes of whisper-large-v3.
WhisperLarge:
  random:
    config.json: &config_2
      <<: *config
      vocab_size: 51866
      d_model: 1280
      encoder_layers: 32
      encoder_attention_heads: 20
      encoder_ffn_dim: 5120
      decoder_layers: 32
      decoder_attention_heads: 20
      decoder_ffn_dim: 5120
      num_mel_bins: 128
    generation_config.json: &generation_config_2
      <<: *generation_config
      decoder_start_token_id: 50357
      eos_token_id: 50356
      no_timestamps_token_id: 50364
      prev_sot_token_id: 50362
      lang_to_id:
        <|en|>: 50358
        <|fr|>: 50359
      task_to_id:
        translate: 50360
        transcribe: 50361
      suppress_tokens: [50357, 50358, 50359, 50360, 50361, 50362, 50363, 50364]
    toy_tokenizer: &toy_tokenizer
      vocab_size: 50365
      special_tokens: *special_tokens

  tiny: *tiny

# The sizes of whisper-large-v3-turbo.
WhisperLargeV3Turbo:
  random:
    config.json:
      <<: *config_2
      decoder_layers: 4
    generation_config.json: *generation_config_2
    toy_tokenizer: *toy_tokenizer

  tiny: *tiny
