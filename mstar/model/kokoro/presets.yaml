# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Kokoro-82M.
Kokoro:
  random:
    config.json: &config
      # Only random weights use these ids, so their order is not the published one.
      vocab: {
        ";": 1, ":": 2, ",": 3, ".": 4, "!": 5, "?": 6, "—": 7, "…": 8, "\"": 9, "(": 10, ")": 11,
        "“": 12, "”": 13, " ": 14, "\u0303": 15, "ʣ": 16, "ʥ": 17, "ʦ": 18, "ʨ": 19, "ᵝ": 20,
        "ꭧ": 21, "A": 22, "I": 23, "O": 24, "Q": 25, "S": 26, "T": 27, "W": 28, "Y": 29, "ᵊ": 30,
        "a": 31, "b": 32, "c": 33, "d": 34, "e": 35, "f": 36, "h": 37, "i": 38, "j": 39, "k": 40,
        "l": 41, "m": 42, "n": 43, "o": 44, "p": 45, "q": 46, "r": 47, "s": 48, "t": 49, "u": 50,
        "v": 51, "w": 52, "x": 53, "y": 54, "z": 55, "ɑ": 56, "ɐ": 57, "ɒ": 58, "æ": 59, "β": 60,
        "ɔ": 61, "ɕ": 62, "ç": 63, "ɖ": 64, "ð": 65, "ʤ": 66, "ə": 67, "ɚ": 68, "ɛ": 69, "ɜ": 70,
        "ɟ": 71, "ɡ": 72, "ɥ": 73, "ɨ": 74, "ɪ": 75, "ʝ": 76, "ɯ": 77, "ɰ": 78, "ŋ": 79, "ɳ": 80,
        "ɲ": 81, "ɴ": 82, "ø": 83, "ɸ": 84, "θ": 85, "œ": 86, "ɹ": 87, "ɾ": 88, "ɻ": 89, "ʁ": 90,
        "ɽ": 91, "ʂ": 92, "ʃ": 93, "ʈ": 94, "ʧ": 95, "ʊ": 96, "ʋ": 97, "ʌ": 98, "ɣ": 99, "ɤ": 100,
        "χ": 101, "ʎ": 102, "ʒ": 103, "ʔ": 104, "ˈ": 105, "ˌ": 106, "ː": 107, "ʰ": 108, "ʲ": 109,
        "↓": 110, "→": 111, "↗": 112, "↘": 113, "ᵻ": 114,
      }
      n_token: 178
      hidden_dim: 512
      style_dim: 128
      n_layer: 3
      max_dur: 50
      text_encoder_kernel_size: 5
      plbert:
        hidden_size: 768
        num_attention_heads: 12
        intermediate_size: 2048
        max_position_embeddings: 512
        num_hidden_layers: 12
        embedding_size: 128
      istftnet: &istftnet
        upsample_initial_channel: 512
        upsample_rates: [10, 6]
        upsample_kernel_sizes: [20, 12]
        resblock_kernel_sizes: [3, 7, 11]
        resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
        gen_istft_n_fft: 20
        gen_istft_hop_size: 5

  tiny:
    config.json:
      <<: *config
      hidden_dim: 16
      style_dim: 8
      n_layer: 2
      plbert:
        hidden_size: 24
        num_attention_heads: 2
        intermediate_size: 40
        max_position_embeddings: 512
        num_hidden_layers: 2
        embedding_size: 12
      istftnet:
        <<: *istftnet
        upsample_initial_channel: 16
