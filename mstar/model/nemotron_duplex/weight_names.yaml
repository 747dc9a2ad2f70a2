# The prefixes of the checkpoint's keys.

# One for each node.
parts:
- stt_model.perception.
- stt_model.llm.
- tts_model.tts_model.
- tts_model.audio_codec.

# What a node reads from outside its part.
loose:
- stt_model.embed_tokens.
- stt_model.lm_head.
- stt_model.function_head.
- tts_model.audio_prompt_latents.
- tts_model.codec_silence_tokens

# Tables that are worked out instead, and what serves only training, voice cloning or transcribing.
unused:
- stt_model.perception.preprocessor.
- stt_model.rnnt_
- tts_model._control_codes
- tts_model.audio_codec.encoder.
- tts_model.audio_codec.prvq._variance_list.
- tts_model.tts_model.audio_prompt_projection_W
- tts_model.tts_model.embed_subword.bos_eos_emb.pad_tensor
- tts_model.tts_model.embed_subword.subword_flag_emb.pad_tensor
