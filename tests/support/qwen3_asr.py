"""A tiny Qwen3-ASR in transformers, which can be taught a few replies and saved in both layouts."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    Qwen2Tokenizer,
    Qwen3ASRConfig,
    Qwen3ASRFeatureExtractor,
    Qwen3ASRForConditionalGeneration,
    Qwen3ASRProcessor,
)

END, AUDIO, TAG = "<|im_end|>", "<|audio_pad|>", "<asr_text>"
ADDED = ["<|endoftext|>", "<|im_start|>", END, "<|audio_start|>", "<|audio_end|>", AUDIO, TAG]
MERGES = ["l a", "g e", "e r", "Ġ t"]
VOCABULARY = sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in MERGES]
IDS = {token: number for number, token in enumerate(VOCABULARY + ADDED)}
ENCODER = {
    "d_model": 128,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "downsample_hidden_size": 6,
    "output_dim": 64,
}
DECODER = {
    "model_type": "qwen3",
    "vocab_size": len(IDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
STOPS = [IDS["<|endoftext|>"], IDS[END]]


class Oracle:
    def __init__(self, folder):
        self.makers, self.converted = folder / "makers", folder / "transformers"
        self.makers.mkdir()
        _write_tokenizer(self.makers)
        self.tokenizer = Qwen2Tokenizer.from_pretrained(self.makers)
        self.processor = Qwen3ASRProcessor(Qwen3ASRFeatureExtractor(), self.tokenizer)
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
        config = Qwen3ASRConfig(
            audio_config=dict(ENCODER),
            text_config=DECODER | rope,
            audio_token_id=IDS[AUDIO],
            eos_token_id=STOPS,
            pad_token_id=STOPS[0],
        )
        self.model = Qwen3ASRForConditionalGeneration(config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
            else:
                parameter.data.normal_(float(name.endswith("weight")), 0.2, generator=generator)

    def inputs(self, samples, context="", opening=""):
        text = (
            f"<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n"
            f"<|audio_start|>{AUDIO}<|audio_end|><|im_end|>\n<|im_start|>assistant\n{opening}"
        )
        return self.processor(text=[text], audio=[samples])

    def generate(self, samples, count, context="", opening="", **settings):
        """The tokens, and every token's log-probability at each step."""
        inputs = self.inputs(samples, context, opening)
        output = self.model.generate(
            **inputs,
            max_new_tokens=count,
            return_dict_in_generate=True,
            output_logits=True,
            **settings,
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens, torch.cat(output.logits).log_softmax(-1)

    def teach(self, lessons):
        """Fit the model until it gives each (samples, reply) by a wide margin."""
        inputs = [self.inputs(samples, opening=reply) for samples, reply in lessons]
        heard = self._tell_apart(inputs)
        lengths = [len(self.tokenizer.encode(reply)) for _, reply in lessons]
        decoder = self.model.model.language_model
        optimiser = torch.optim.Adam(decoder.parameters(), 1e-2, betas=(0.8, 0.95))
        for _ in range(200):
            losses = []
            for given, audio, length in zip(inputs, heard, lengths, strict=True):
                [ids] = given["input_ids"]
                x = decoder.embed_tokens(ids).masked_scatter((ids == IDS[AUDIO])[:, None], audio)
                hidden = decoder(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
                logits = self.model.lm_head(hidden[-length - 1 : -1])
                losses.append(F.cross_entropy(logits, ids[-length:], reduction="none"))
            losses = torch.cat(losses)
            if losses.max() < 0.4:
                return
            optimiser.zero_grad()
            (losses + losses.square()).mean().backward()
            torch.nn.utils.clip_grad_norm_(decoder.parameters(), 1.0)
            optimiser.step()
        raise AssertionError("the tiny model did not learn its lessons")

    @torch.no_grad()
    def _tell_apart(self, inputs):
        """A random encoder's clips all look alike. Give each its own direction, by regression."""
        tower, projector = self.model.model.audio_tower, self.model.model.multi_modal_projector
        encoded = [tower(x["input_features"], x["input_features_mask"])[0] for x in inputs]
        generator = torch.Generator().manual_seed(1)
        x = projector.act(projector.linear_1(torch.cat(encoded)))
        y = torch.cat([torch.randn(64, generator=generator).expand(len(e), -1) for e in encoded])
        centred = x - x.mean(0)
        weight = torch.linalg.solve(centred.T @ centred + 0.1 * torch.eye(128), centred.T @ y).T
        projector.linear_2.weight.copy_(weight)
        projector.linear_2.bias.copy_(-weight @ x.mean(0))
        return [projector(e) for e in encoded]

    def save(self):
        self.model.save_pretrained(self.converted)
        self.tokenizer.save_pretrained(self.converted)
        prefixes = {
            "model.language_model.": "thinker.model.",
            "model.audio_tower.": "thinker.audio_tower.",
            "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
            "lm_head.": "thinker.lm_head.",
        }
        tensors = {
            new + name.removeprefix(old): tensor.clone()
            for name, tensor in self.model.state_dict().items()
            for old, new in prefixes.items()
            if name.startswith(old)
        }
        save_file(tensors, self.makers / "model.safetensors")
        scaling = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
        thinker = {
            "audio_config": ENCODER | {"model_type": "qwen3_asr_audio_encoder"},
            "text_config": DECODER | {"rope_theta": 1_000_000, "rope_scaling": scaling},
            "audio_token_id": IDS[AUDIO],
        }
        generation = {"eos_token_id": STOPS, "do_sample": False, "temperature": 1e-6}
        _write(self.makers / "config.json", {"model_type": "qwen3_asr", "thinker_config": thinker})
        _write(self.makers / "generation_config.json", generation)


def _write(path, content):
    path.write_text(json.dumps(content))


def _write_tokenizer(folder):
    """As the makers publish it, with no tokenizer.json."""
    _write(folder / "vocab.json", {token: IDS[token] for token in VOCABULARY})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES]))
    added = {IDS[token]: {"content": token, "special": token != TAG} for token in ADDED}
    named = {
        "audio_token": AUDIO,
        "audio_bos_token": "<|audio_start|>",
        "audio_eos_token": "<|audio_end|>",
    }
    _write(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": added,
            "extra_special_tokens": named,
            "eos_token": END,
            "pad_token": "<|endoftext|>",
        },
    )
