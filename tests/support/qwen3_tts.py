"""Qwen3-TTS assembled from the parts that transformers has, and saved in the published layout.

The transformers are Qwen3's, the quantiser is Mimi's and the rest of the codec is Qwen3-Omni's. It
keeps no cache and decodes a recording whole, so it shares none of the engine's ways.
"""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from mstar.graph import Checkpoint, Tokenizer
from mstar.model.qwen3_tts.model import Qwen3TTS

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
SIZES += ("num_attention_heads", "num_key_value_heads")
END, CODEBOOK = 2150, 2048


def modules(**parts):
    holder = nn.Module()
    for name, part in parts.items():
        setattr(holder, name, part)
    return holder


def qwen3(sizes, **parts):
    from transformers import Qwen3Config, Qwen3Model

    config = Qwen3Config(
        vocab_size=1, rope_theta=sizes["rope_theta"], **{n: sizes[n] for n in SIZES}
    )
    model = Qwen3Model(config)
    model.embed_tokens = None
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def build_talker(config):
    inner, width, text = (
        config["code_predictor_config"],
        config["hidden_size"],
        config["text_hidden_size"],
    )
    others, narrow = range(config["num_code_groups"] - 1), inner["hidden_size"]
    embeddings = nn.ModuleList(nn.Embedding(CODEBOOK, width) for _ in others)
    return modules(
        model=qwen3(
            config,
            text_embedding=nn.Embedding(config["text_vocab_size"], text),
            codec_embedding=nn.Embedding(config["vocab_size"], width),
        ),
        text_projection=modules(
            linear_fc1=nn.Linear(text, text), linear_fc2=nn.Linear(text, width)
        ),
        codec_head=nn.Linear(width, config["vocab_size"], bias=False),
        code_predictor=modules(
            model=qwen3(inner, codec_embedding=embeddings),
            lm_head=nn.ModuleList(nn.Linear(narrow, CODEBOOK, bias=False) for _ in others),
            small_to_mtp_projection=nn.Identity() if narrow == width else nn.Linear(width, narrow),
        ),
    )


def build_codec(config):
    from transformers import MimiConfig
    from transformers.models.mimi.modeling_mimi import MimiSplitResidualVectorQuantizer
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni

    latent, width, code = config["latent_dim"], config["hidden_size"], config["codebook_dim"]
    shared = {n: config[n] for n in (*SIZES, "sliding_window", "decoder_dim")}
    codec = omni.Qwen3OmniMoeCode2Wav(
        omni.Qwen3OmniMoeCode2WavConfig(**shared | {"hidden_size": latent})
    )
    del codec.code_embedding
    for part in codec.modules():
        if isinstance(part, omni.Qwen3OmniMoeCausalTransConvNet):
            # Omni trims both ends.
            part.left_pad = 0
    codec.pre_conv = omni.Qwen3OmniMoeCausalConvNet(code, latent, 3)
    codec.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel._from_config(
        omni.Qwen3OmniMoeCode2WavConfig(**shared)
    )
    codec.pre_transformer.input_proj = nn.Linear(latent, width)
    codec.pre_transformer.output_proj = nn.Linear(width, latent)
    codec.quantizer = MimiSplitResidualVectorQuantizer(
        MimiConfig(
            hidden_size=code,
            codebook_dim=code // 2,
            vector_quantization_hidden_dimension=code // 2,
            num_quantizers=config["num_quantizers"],
        )
    )
    return codec


def published_name(name):
    for old, new in {
        "semantic_residual_vector_quantizer": "rvq_first",
        "acoustic_residual_vector_quantizer": "rvq_rest",
        "rvq_first.layers": "rvq_first.vq.layers",
        "rvq_rest.layers": "rvq_rest.vq.layers",
        ".codebook.": "._codebook.",
        "embed_sum": "embedding_sum",
    }.items():
        name = name.replace(old, new)
    return f"decoder.{name}"


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


class Reference:
    """`change` edits the folder's configs before they are read."""

    @torch.no_grad()
    def __init__(self, folder, change=lambda folder: None):
        Qwen3TTS.write_configs(checkpoint := Checkpoint(folder), tiny=True)
        checkpoint.write("generation_config.json", {})
        change(folder)
        self.folder, self.tokenizer = folder, Tokenizer(checkpoint)
        self.config = checkpoint.read("config.json", dict)
        self.talker = build_talker(self.config["talker_config"]).eval()
        codec_config = checkpoint.read("speech_tokenizer/config.json", dict)["decoder_config"]
        self.codec = build_codec(codec_config).eval()
        talker = {f"talker.{name}": tensor for name, tensor in self.talker.state_dict().items()}
        codec = {published_name(name): tensor for name, tensor in self.codec.state_dict().items()}
        codec = {name: tensor for name, tensor in codec.items() if "initialized" not in name}
        generator = torch.Generator().manual_seed(0)
        for name, tensor in (talker | codec).items():
            if tensor.ndim > 1:
                # The vocoder's layers are kept small, so that its output is not clipped.
                gain = 0.45 if name.startswith("decoder.decoder") else 1.5
                tensor.normal_(0, gain * tensor[0].numel() ** -0.5, generator=generator)
            else:
                near_one = name.endswith(("weight", "usage", "scale", "gamma"))
                tensor.normal_(float(near_one), 0.15, generator=generator)
        # The end then comes within some dozens of frames.
        self.talker.codec_head.weight[END] *= 2.5
        save_file(talker, folder / "model.safetensors")
        codec["encoder.downsample.conv.weight"] = torch.zeros(1)
        save_file(codec, folder / "speech_tokenizer" / "model.safetensors")

    def _text(self, ids):
        projection = self.talker.text_projection
        x = projection.linear_fc1(self.talker.model.text_embedding(torch.tensor(ids)))
        return projection.linear_fc2(nn.functional.silu(x))

    def _codes(self, ids):
        return self.talker.model.codec_embedding(torch.tensor(ids))

    @torch.no_grad()
    def talk(self, text, tags, choose, instructions="", text_first=True):
        """Frames, until `choose(frame, codebook, scores)` gives the end."""
        from transformers import RepetitionPenaltyLogitsProcessor

        pad, start, end = (self.config[f"tts_{name}_token_id"] for name in ("pad", "bos", "eos"))
        turn = f"<|im_start|>user\n{instructions}<|im_end|>\n" if instructions else ""
        words = [*self.tokenizer.encode(text), end]
        rows = [
            self._text(self.tokenizer.encode(f"{turn}<|im_start|>assistant\n")),
            self._text([pad] * len(tags) + [start]) + self._codes([*tags, 2148]),
        ]
        if text_first:
            rows.append(self._text(words) + self._codes([2148]))
            words = []
        frames, spoken, predictor = [], self._codes([2149]), self.talker.code_predictor
        while True:
            rows.append(spoken + self._text([words.pop(0) if words else pad]))
            state = self.talker.model(inputs_embeds=torch.cat(rows)[None]).last_hidden_state[0, -1:]
            firsts = torch.tensor([[frame[0] for frame in frames]], dtype=torch.long)
            [scores] = RepetitionPenaltyLogitsProcessor(1.05)(firsts, self.talker.codec_head(state))
            banned = [n for n in range(CODEBOOK, len(scores)) if n != END or len(frames) < 2]
            scores[banned] = -torch.inf
            if (first := choose(len(frames), 0, scores)) == END:
                return frames
            frame, heard = [first], [state, self._codes([first])]
            for head, embed in zip(predictor.lm_head, predictor.model.codec_embedding, strict=True):
                x = predictor.small_to_mtp_projection(torch.cat(heard))
                x = predictor.model(inputs_embeds=x[None]).last_hidden_state[0, -1]
                frame.append(choose(len(frames), len(frame), head(x)))
                heard.append(embed(torch.tensor(frame[-1:])))
            frames.append(frame)
            spoken = sum(heard[1:])

    @torch.no_grad()
    def decode(self, frames):
        codec, transformer = self.codec, self.codec.pre_transformer
        x = codec.pre_conv(codec.quantizer.decode(torch.tensor(frames).T[None])).transpose(1, 2)
        x = transformer(inputs_embeds=transformer.input_proj(x)).last_hidden_state
        x = transformer.output_proj(x).transpose(1, 2)
        for block in (*(block for pair in codec.upsample for block in pair), *codec.decoder):
            x = block(x)
        return x.clamp(-1, 1)[0, 0].numpy()
