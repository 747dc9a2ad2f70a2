"""Speech in. Each batch goes from samples on the host to tokens on the host."""

from functools import cache
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.baselines import DEVICE, DTYPE, Baseline

SAMPLE_RATE = 16_000


@cache
def _noise(clips: int, seconds: float) -> list[np.ndarray]:
    shape = (clips, round(seconds * SAMPLE_RATE))
    return list(np.random.default_rng(0).uniform(-0.1, 0.1, shape).astype(np.float32))


class Listener(Baseline):
    figure = "times_real_time"
    extractor: Any

    def features(self, requests: int, **options: Any) -> Any:
        return self.extractor(
            _noise(requests, self.job["clip_seconds"]),
            sampling_rate=SAMPLE_RATE,
            return_tensors="pt",
            device=DEVICE.type,
            **options,
        ).to(DEVICE, DTYPE)


class Whisper(Listener):
    def load(self) -> None:
        config = transformers.WhisperConfig(
            **self.config(), pad_token_id=0, begin_suppress_tokens=None
        )
        with DEVICE:
            self.model = transformers.WhisperForConditionalGeneration(config).to(DTYPE).eval()
        self.extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
        ids = self.config("generation_config.json")
        self.model.generation_config.decoder_start_token_id = ids["decoder_start_token_id"]
        self.opening = [
            ids["decoder_start_token_id"],
            ids["lang_to_id"]["<|en|>"],
            ids["task_to_id"]["transcribe"],
            ids["no_timestamps_token_id"],
        ]

    def serve(self, requests: int, **setting: Any) -> float:
        self.generate(
            self.model,
            len(self.opening),
            input_features=self.features(requests).input_features,
            decoder_input_ids=torch.tensor([self.opening] * requests, device=DEVICE),
            **setting,
        ).cpu()
        return requests * self.job["clip_seconds"]


class Qwen3ASR(Listener):
    def load(self) -> None:
        config = transformers.AutoConfig.from_pretrained(self.folder)
        with DEVICE:
            self.model = transformers.Qwen3ASRForConditionalGeneration._from_config(
                config, dtype=DTYPE
            ).eval()
        self.extractor = transformers.Qwen3ASRFeatureExtractor()
        audio = "<|audio_pad|>" * round(13 * self.job["clip_seconds"])
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        self.opening = tokenizer.encode(
            f"<|im_start|>system\n<|im_end|>\n<|im_start|>user\n<|audio_start|>{audio}<|audio_end|>"
            "<|im_end|>\n<|im_start|>assistant\nlanguage English<asr_text>"
        )

    def serve(self, requests: int, **setting: Any) -> float:
        features = self.features(requests, padding=True, return_attention_mask=True)
        ids = torch.tensor([self.opening] * requests, device=DEVICE)
        self.generate(
            self.model,
            len(self.opening),
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            input_features=features.input_features,
            input_features_mask=features.attention_mask,
            **setting,
        ).cpu()
        return requests * self.job["clip_seconds"]
