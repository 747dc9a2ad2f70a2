# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3-TTS 0.6B. The tiny preset has the features of the 1.7B model.
Qwen3TTS:
  random:
    config.json:
      model_type: qwen3_tts
      tts_model_type: custom_voice
      tts_model_size: 0b6
      tts_pad_token_id: 151930
      tts_bos_token_id: 151931
      tts_eos_token_id: 151932
      talker_config: &talker_config
        num_hidden_layers: 28
        hidden_size: 1024
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 128
        intermediate_size: 3072
        text_hidden_size: 2048
        num_code_groups: 16
        rope_theta: 1000000
        codec_pad_id: 2148
        codec_bos_id: 2149
        codec_eos_token_id: 2150
        codec_think_id: 2154
        codec_nothink_id: 2155
        codec_think_bos_id: 2156
        codec_think_eos_id: 2157
        codec_language_id: {
          chinese: 2055, english: 2050, french: 2061, german: 2053, italian: 2070, japanese: 2058,
          korean: 2064, portuguese: 2071, russian: 2069, spanish: 2054, beijing_dialect: 2074,
          sichuan_dialect: 2062,
        }
        spk_id: {
          aiden: 2861, dylan: 2878, eric: 2875, ono_anna: 2873, ryan: 3061, serena: 3066,
          sohee: 2864, uncle_fu: 3010, vivian: 3065,
        }
        spk_is_dialect:
          dylan: beijing_dialect
          eric: sichuan_dialect
        vocab_size: 3072
        text_vocab_size: 151936
        code_predictor_config:
          num_hidden_layers: 5
          hidden_size: 1024
          num_attention_heads: 16
          num_key_value_heads: 8
          head_dim: 128
          intermediate_size: 3072
          num_code_groups: 16
          rope_theta: 1000000
          vocab_size: 2048
    generation_config.json:
      max_new_tokens: 8192
    speech_tokenizer/config.json:
      decoder_config:
        num_hidden_layers: 8
        hidden_size: 512
        num_attention_heads: 16
        num_key_value_heads: 16
        head_dim: 64
        intermediate_size: 1024
        codebook_dim: 512
        latent_dim: 1024
        decoder_dim: 1536
        sliding_window: 72
        codebook_size: 2048
        num_quantizers: 16
        upsampling_ratios: [2, 2]
        upsample_rates: [8, 5, 4, 3]
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: &special_tokens [
        <tts_pad>, <tts_bos>, <tts_eos>, assistant, <|im_start|>, <|im_end|>,
      ]

  tiny:
    config.json:
      model_type: qwen3_tts
      tts_model_type: custom_voice
      tts_model_size: tiny
      tts_pad_token_id: 506
      tts_bos_token_id: 507
      tts_eos_token_id: 508
      talker_config:
        <<: *talker_config
        num_hidden_layers: 2
        hidden_size: 48
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 64
        intermediate_size: 64
        text_hidden_size: 40
        num_code_groups: 4
        text_vocab_size: 512
        code_predictor_config:
          num_hidden_layers: 2
          hidden_size: 32
          num_attention_heads: 4
          num_key_value_heads: 2
          head_dim: 16
          intermediate_size: 48
          num_code_groups: 4
          rope_theta: 1000000
          vocab_size: 2048
    generation_config.json:
      # Random weights seldom sample the end code.
      max_new_tokens: 25
    speech_tokenizer/config.json:
      decoder_config:
        num_hidden_layers: 2
        hidden_size: 24
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 16
        intermediate_size: 32
        codebook_dim: 16
        latent_dim: 32
        decoder_dim: 64
        sliding_window: 6
        codebook_size: 2048
        num_quantizers: 4
        upsampling_ratios: [2, 2]
        upsample_rates: [8, 5, 4, 3]
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens
