"""Each node against the makers' modules or transformers, with calls of three lengths in a batch."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from mstar.graph import Checkpoint, ConfigError, Media, Sampling, StartupError
from mstar.layers import Weights
from mstar.media.raw import sound_file
from mstar.model.nemotron_duplex.config import Flags
from mstar.model.nemotron_duplex.framing import Spans
from mstar.model.nemotron_duplex.mamba import Mamba
from mstar.model.nemotron_duplex.mixture import plan_iterations
from mstar.model.nemotron_duplex.model import DuplexSettings, NemotronDuplex
from mstar.sampling.sampler import Sampler
from tests.model.nemotron_duplex.checkpoints import (
    CALLS,
    END,
    LAG,
    NOISE,
    PAD,
    START,
    TOP_P,
    drawn,
    recorded,
    speech,
    tensors,
)
from tests.model.nemotron_duplex.oracle import Language
from tests.model.nemotron_duplex.stages import Stage
from tests.support.graphs import _as_one_kernel, stand_in_for_cuda_graphs


@pytest.fixture(params=["eager", "captured"])
def stage(request, folder, monkeypatch):
    if captured := request.param == "captured":
        stand_in_for_cuda_graphs(monkeypatch.setattr)
        monkeypatch.setattr(Mamba, "mix", _as_one_kernel(Mamba.mix))
    return lambda name: Stage(folder, name, captured=captured)


def expected(kind):
    return {call: torch.tensor(recorded()[f"{call}.{kind}"]) for call in CALLS}


def spans_of(samples, rate=16_000, cuts=()):
    reader = Spans(60)
    pieces = [Media("audio", sound_file(piece, rate)) for piece in np.split(samples, cuts)]
    return [span for piece in pieces for span in reader.read(piece)] + reader.finish()


def words_of(folder, call):
    return Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json")).encode(CALLS[call][0]).ids


def read_prompts(llm, folder):
    ids = {call: [START, *words_of(folder, call), END] for call in CALLS if CALLS[call][0]}
    for part in (slice(2), slice(2, None)):
        llm.prefill({call: [(PAD, PAD, token) for token in ids[call][part]] for call in ids})


def answer(llm, heard, **sampling):
    return llm.run(None, heard, (PAD, PAD), Sampling(**sampling))


def speak(talker, said, hush=False):
    """The codes for each call's text tokens, after the voice prompt."""
    module = talker.module
    nothing, vocab_size = (-1,) * len(module.quantiser.books), len(module._text)
    voice = [(*nothing, -1, vocab_size + frame) for frame in range(module.voice.shape[1])]
    talker.prefill(dict.fromkeys(said, voice))
    text = {call: tokens[:, 0].tolist() for call, tokens in said.items()}
    frames = talker.run(None, text, (*nothing, Flags.HUSHES * hush), Sampling())
    return {call: codes[:, :-1] for call, codes in frames.items()}


def sound_of(codec, codes):
    return codec.run("codec_chunk", {c: [[*row, 0] for row in codes[c].tolist()] for c in codes})


def test_the_encoder_gives_frame_by_frame_what_nemo_gives_for_the_whole(stage):
    encoder = stage("conformer_encoder")
    heard = encoder.run("encode", {call: spans_of(speech(call)) for call in CALLS})
    torch.testing.assert_close(heard, expected("heard"), atol=2e-5, rtol=0)


def test_the_llm_has_the_states_of_transformers(folder):
    read_prompts(llm := Stage(folder, "nano_llm"), folder)
    language, steps, heard = Language(folder), [], expected("heard")
    llm.module.register_forward_hook(lambda *io: steps.append(list(io[2])))
    for call, said in answer(llm, heard).items():
        states = torch.stack([rows.pop(0) for rows in steps[: len(said)]])
        oracle = language.states(words_of(folder, call), heard[call], said[:-1].tolist())
        torch.testing.assert_close(states, oracle, atol=2e-5, rtol=0)


def test_the_llm_feeds_back_both_of_its_tokens(stage, folder):
    read_prompts(llm := stage("nano_llm"), folder)
    said = answer(llm, expected("heard"))
    torch.testing.assert_close(said, expected("said"))
    assert {START, END, PAD} < set(said["long"][:, 0].tolist())
    assert llm.runner.captured_steps == (2 + len(said["long"])) * llm.captured


@pytest.mark.parametrize("sampling", [{"temperature": 50.0}, {"repetition_penalty": 100.0}])
def test_sampling_and_penalties_touch_only_words(folder, sampling):
    llm, logits = Stage(folder, "nano_llm"), []
    llm.module.heads.register_forward_hook(lambda *io: logits.append(io[2][0, : PAD + 1].clone()))
    text = answer(llm, {"long": expected("heard")["long"].repeat(3, 1)}, **sampling)["long"][:, 0]
    best = torch.stack(logits).argmax(1)
    is_word = best < START
    assert text[~is_word].equal(best[~is_word])
    assert len(set(best[~is_word].tolist())) < sum(~is_word)
    assert not text[is_word].equal(best[is_word])
    if "repetition_penalty" in sampling:
        assert len(set(words := text[text < START].tolist())) == len(words)


@pytest.mark.parametrize(("hush", "kind"), [(False, "codes"), (True, "hushed_codes")])
def test_the_talker_writes_the_codes_of_nemo(stage, hush, kind):
    codes = speak(talker := stage("eartts_talker"), expected("said"), hush)
    torch.testing.assert_close(codes, expected(kind))
    assert codes["long"].equal(expected("codes")["long"]) != hush
    assert talker.runner.captured_steps == (1 + len(codes["long"])) * talker.captured


def test_the_talker_has_the_states_of_nemo_with_and_without_text(folder):
    talker, states = Stage(folder, "eartts_talker"), []
    talker.module.backbone.register_forward_hook(lambda *io: states.append(io[2]))
    speak(talker, {"long": expected("said")["long"]})
    oracle = expected("talker_states")["long"]
    torch.testing.assert_close(torch.stack(states[1:]), oracle, atol=5e-5, rtol=0)


def test_the_mixture_draws_as_nemo_does_from_the_same_noise(folder):
    head = Stage(folder, "eartts_talker").module.mog_head
    head._speaker.inference_noise_scale = NOISE
    sampler = Sampler(len(head.proj_logits.weight), 16, {}, torch.device("cpu"))
    for seed in range(16):
        sampler.start(seed, Sampling(temperature=1.0, top_p=TOP_P), seed, [], [])
    rows = torch.from_numpy(sampler.describe(list(range(16)), [0] * 16))
    latents = head(
        drawn("states", 16, 2, 32), lambda x: sampler.sample(x, rows)[0], drawn("noise", 16, 16)
    )
    torch.testing.assert_close(latents, torch.tensor(recorded()["latents"]), atol=1e-5, rtol=1e-4)


def test_the_codec_leaves_no_seams(stage):
    codec = stage("audio_codec")
    sound = {call: rows.flatten() for call, rows in sound_of(codec, expected("codes")).items()}
    torch.testing.assert_close(sound["short"], expected_streamed(), atol=5e-5, rtol=0)
    for call, whole in expected("sound").items():
        assert whole.std() > 0.05
        # A whole decode scales its first samples up, as fewer spectra overlap there.
        torch.testing.assert_close(sound[call][2 * LAG :], whole[LAG:-LAG], atol=5e-5, rtol=0)


def expected_streamed():
    return torch.tensor(recorded()["short.streamed"])


def test_bfloat16_stays_close(folder):
    encoder, llm, talker, codec = (
        Stage(folder, name, torch.bfloat16)
        for name in ("conformer_encoder", "nano_llm", "eartts_talker", "audio_codec")
    )
    heard = encoder.run("encode", {"short": spans_of(speech("short"))})
    torch.testing.assert_close(heard["short"].float(), expected("heard")["short"], atol=0.1, rtol=0)
    read_prompts(llm, folder)
    said = answer(llm, heard)
    assert said["short"][0, 0] == expected("said")["short"][0, 0]
    assert speak(talker, said)["short"][0, 0] == expected("codes")["short"][0, 0]
    sound = sound_of(codec, {"short": expected("codes")["short"]})
    torch.testing.assert_close(sound["short"].flatten(), expected_streamed(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("rate", [16_000, 24_000, 44_100])
def test_the_spans_do_not_depend_on_how_the_sound_was_cut(rate):
    samples = speech("long")
    whole = spans_of(samples, rate)
    assert spans_of(samples, rate, [1, 150, 151, 1900, 9000, 9333]) == whole
    assert len(whole) == -(-len(samples) * 16_000 // (rate * 1280))


@pytest.mark.parametrize(("samples", "frames"), [(1, 1), (200, 1), (1280, 1), (1281, 2), (1500, 2)])
def test_each_frame_that_has_begun_is_answered(samples, frames):
    assert len(spans_of(speech("long")[:samples])) == frames


@pytest.mark.parametrize("rate", [16_000, 24_000, 48_000])
def test_each_80_ms_is_answered_without_waiting_for_the_next(rate):
    reader, piece = Spans(60), Media("audio", sound_file(speech("long")[: rate * 2 // 25], rate))
    assert [len(reader.read(piece)) for _ in range(40)] == [1] * 40


def test_the_published_sizes_give_the_published_model(tmp_path):
    NemotronDuplex.write_configs(checkpoint := Checkpoint(tmp_path, random=True), tiny=False)
    model = NemotronDuplex(checkpoint, DuplexSettings())
    rounds = plan_iterations(model.config.speaker.tts_config)
    assert [len(books) for books in rounds] == [1, 1, 3, 4, 22]
    assert (model.config.voice_frames, model.stream_limits) == (37, {"audio_in": 1500})
    weights = Weights(checkpoint, torch.device("meta"), torch.bfloat16)
    with weights.as_default():
        llm = model.nano_llm.build(weights)
    # 8.9 B, and the function head.
    assert round(sum(p.numel() for p in llm.parameters()) / 1e9, 1) == 9.5
    with pytest.raises(ConfigError, match=r"max_session_s may be at most 597\.04"):
        NemotronDuplex(checkpoint, DuplexSettings(max_session_s=600))


@pytest.mark.parametrize(
    ("node", "name"),
    [
        ("conformer_encoder", "stt_model.perception.encoder.layers.1.self_attn.pos_bias_u"),
        ("nano_llm", "stt_model.function_head.weight"),
        ("eartts_talker", "tts_model.audio_prompt_latents.Aria"),
        ("audio_codec", "tts_model.audio_codec.prvq.mus_list.5"),
    ],
)
def test_weights_that_are_missing_or_unknown_stop_the_start(folder, tmp_path, node, name):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    saved = tensors()
    save_file(saved | {"stt_model.asr_head.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"unexpected weights: stt_model\.asr_head"):
        Stage(tmp_path, node)
    del saved[name]
    save_file(saved, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=f"lacks weights: {name}"):
        Stage(tmp_path, node)


def test_an_encoder_that_looks_ahead_is_refused(folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["model"]["stt"]["model"]["perception"]["encoder"]["att_context_size"] = [
        [70, 13],
        [70, 0],
    ]
    Checkpoint(tmp_path).write("config.json", config)
    with pytest.raises(StartupError, match="nothing ahead"):
        NemotronDuplex(Checkpoint(tmp_path), DuplexSettings())
