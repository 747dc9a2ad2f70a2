# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of VoiceChat, whose language model is Nemotron Nano 9B v2.
NemotronDuplex:
  random:
    config.json:
      model:
        stt:
          model:
            perception:
              preprocessor:
                features: 128
                n_fft: 512
                window_size: 0.025
                normalize: NA
              encoder: &encoder
                n_layers: 24
                d_model: 1024
                n_heads: 8
                subsampling_conv_channels: 256
                att_context_size: [70, 0]
                conv_kernel_size: 9
                xscaling: false
                use_bias: false
                subsampling: dw_striding
                subsampling_factor: 8
                causal_downsampling: true
                conv_context_size: causal
                conv_norm_type: layer_norm
            duplex_function_channel_weight: 2.0
        speech_generation:
          model:
            tts_config:
              backbone_type: gemma3_text
              backbone_config:
                hidden_size: 1152
                intermediate_size: 4608
                num_hidden_layers: 28
                num_attention_heads: 16
                num_key_value_heads: 16
                head_dim: 72
                sliding_window_pattern: 6
                sliding_window: 7500
              cas_config:
                backbone_config:
                  encoder:
                    hidden_size: 1152
                    intermediate_size: 4608
                    num_hidden_layers: 1
                    num_attention_heads: 16
                    num_key_value_heads: 16
                    head_dim: 72
              mog_head_config:
                intermediate_size: 4608
                num_layers: 3
                num_predictions: 1024
                low_rank: 64
              exponent: 3.0
              latent_size: 512
              codebook_size: 1024
              num_quantizers: 31
            codec_config: &codec_config
              n_fft: 16
              hop_length: 4
              base_hidden_size: 384
              channel_mult: [1, 2, 4]
              rates: [7, 7, 9]
              num_blocks: 3
              kernel_size: 7
              latent_size: 512
              codebook_size: 1024
              num_quantizers: 31
            inference_guidance_scale: 0.2
            inference_top_p_or_k: 0.95
            inference_noise_scale: 0.001
          data:
            audio_prompt_duration: 3.0
            target_sample_rate: 22050
    tokenizer/config.json: &tokenizer_config
      hybrid_override_pattern: M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-
      vocab_size: 131072
      hidden_size: 4480
      intermediate_size: 15680
      num_attention_heads: 40
      num_key_value_heads: 8
      head_dim: 128
      mamba_num_heads: 128
      mamba_head_dim: 80
      ssm_state_size: 128
      n_groups: 8
      layer_norm_epsilon: 1.0e-05
      conv_kernel: 4
      mlp_hidden_act: relu2
      mamba_hidden_act: silu
      sliding_window: null
    toy_tokenizer:
      folder: tokenizer
      vocab_size: 131072
      special_tokens: [<s>, </s>, <SPECIAL_12>]

  tiny:
    config.json:
      model:
        stt:
          model:
            perception:
              preprocessor:
                features: 32
                n_fft: 512
                window_size: 0.025
                normalize: NA
              encoder:
                <<: *encoder
                n_layers: 2
                d_model: 32
                n_heads: 2
                subsampling_conv_channels: 8
                att_context_size: [6, 0]
            duplex_function_channel_weight: 2.0
        speech_generation:
          model:
            tts_config:
              backbone_type: gemma3_text
              backbone_config:
                hidden_size: 32
                intermediate_size: 48
                num_hidden_layers: 2
                num_attention_heads: 4
                num_key_value_heads: 2
                head_dim: 12
                sliding_window_pattern: 2
                sliding_window: 7500
              cas_config:
                backbone_config:
                  encoder:
                    hidden_size: 32
                    intermediate_size: 48
                    num_hidden_layers: 1
                    num_attention_heads: 4
                    num_key_value_heads: 2
                    head_dim: 12
              mog_head_config:
                intermediate_size: 48
                num_layers: 1
                num_predictions: 24
                low_rank: 4
              exponent: 3.0
              latent_size: 16
              codebook_size: 32
              num_quantizers: 6
            codec_config:
              <<: *codec_config
              base_hidden_size: 8
              num_blocks: 1
              latent_size: 16
              codebook_size: 32
              num_quantizers: 6
            inference_guidance_scale: 0.2
            inference_top_p_or_k: 0.95
            inference_noise_scale: 0.001
          data:
            audio_prompt_duration: 0.5
            target_sample_rate: 22050
    tokenizer/config.json:
      <<: *tokenizer_config
      hybrid_override_pattern: M-M*-M*
      vocab_size: 400
      hidden_size: 48
      intermediate_size: 80
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 64
      mamba_num_heads: 4
      mamba_head_dim: 20
      ssm_state_size: 16
      n_groups: 2
    toy_tokenizer:
      folder: tokenizer
      vocab_size: 400
      special_tokens: [<s>, </s>, <SPECIAL_12>]
