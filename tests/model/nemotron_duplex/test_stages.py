"""Each node against the makers' modules or transformers, with calls of three lengths in a batch."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from mstar.graph import Checkpoint, ConfigError, Media, StartupError
from mstar.layers import Weights
from mstar.media.raw import sound_file
from mstar.model.nemotron_duplex.hearing import Spans
from mstar.model.nemotron_duplex.mixture import plan_rounds
from mstar.model.nemotron_duplex.model import DuplexSettings, NemotronDuplex
from mstar.model.nemotron_duplex.sizes import write_configs
from mstar.sampling.frames import GREEDY, plan_draws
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
from tests.support.graphs import stand_in_for_cuda_graphs


@pytest.fixture(params=["eager", "captured"])
def stage(request, folder, monkeypatch):
    if captured := request.param == "captured":
        stand_in_for_cuda_graphs(monkeypatch.setattr)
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
        inputs = {call: {"ids": prompt[part]} for call, prompt in ids.items()}
        llm.module.prefill_text(llm.batch(inputs, tokens={c: len(ids[c][part]) for c in ids}))


def open_voices(talker):
    tokens = dict.fromkeys(CALLS, talker.module.voice.shape[1])
    talker.module.talker_prefill(talker.batch({call: {} for call in CALLS}, tokens=tokens))


def test_the_encoder_gives_frame_by_frame_what_nemo_gives_for_the_whole(stage):
    encoder = stage("conformer_encoder")
    heard = encoder.run(encoder.module.encode, {call: spans_of(speech(call)) for call in CALLS})
    torch.testing.assert_close(heard, expected("heard"), atol=2e-5, rtol=0)


def test_the_llm_has_the_states_of_transformers(folder):
    llm, language, said = Stage(folder, "nano_llm"), Language(folder), expected("said")

    def transform(batch):
        heard, last = (
            torch.stack(x) for x in zip(*(w.items[0] for w in batch["feed"]), strict=True)
        )
        return llm.module.transform(batch, heard, *last.T, torch.arange(len(batch) + 1))

    read_prompts(llm, folder)
    feeds = {
        call: list(zip(heard, [torch.tensor([PAD, PAD]), *said[call]], strict=False))
        for call, heard in expected("heard").items()
    }
    for call, states in llm.run(transform, feeds).items():
        words, heard = words_of(folder, call), expected("heard")[call]
        oracle = language.states(words, heard, said[call][:-1].tolist())
        torch.testing.assert_close(states, oracle, atol=2e-5, rtol=0)


def test_the_llm_feeds_back_both_of_its_tokens(stage, folder):
    read_prompts(llm := stage("nano_llm"), folder)
    text = llm.run(llm.module.decode, expected("heard"), draw=GREEDY, penalty=1.0)
    torch.testing.assert_close(text, {call: said[:, :1] for call, said in expected("said").items()})
    assert {START, END, PAD} < set(text["long"].flatten().tolist())


@pytest.mark.parametrize("drawing", [{"draw": (50.0, 0, 1.0)}, {"penalty": 100.0}])
def test_sampling_and_penalties_touch_only_words(folder, drawing):
    llm, logits, drawing = Stage(folder, "nano_llm"), [], {"draw": GREEDY, "penalty": 1.0} | drawing
    llm.module.heads.register_forward_hook(lambda *io: logits.append(io[2][0, : PAD + 1]))
    feed = {"long": expected("heard")["long"].repeat(3, 1)}
    text = llm.run(llm.module.decode, feed, **drawing)["long"].flatten()
    best = torch.stack(logits).argmax(1)
    is_word = best < START
    assert text[~is_word].equal(best[~is_word])
    assert len(set(best[~is_word].tolist())) < sum(~is_word)
    assert not text[is_word].equal(best[is_word])
    if drawing["penalty"] > 1:
        assert len(set(words := text[text < START].tolist())) == len(words)


@pytest.mark.parametrize(("hush", "kind"), [(False, "codes"), (True, "hushed_codes")])
def test_the_talker_writes_the_codes_of_nemo(stage, hush, kind):
    open_voices(talker := stage("eartts_talker"))
    assert talker.graphs.replays == talker.captured
    text = {call: said[:, :1].tolist() for call, said in expected("said").items()}
    codes = talker.run(talker.module.talker_decode, text, hush=hush)
    torch.testing.assert_close(codes, expected(kind))
    assert codes["long"].equal(expected("codes")["long"]) != hush


def test_the_talker_has_the_states_of_nemo_with_and_without_text(folder):
    open_voices(talker := Stage(folder, "eartts_talker"))
    states = []
    talker.module.backbone.register_forward_hook(lambda *io: states.append(io[2]))
    talker.run(
        talker.module.talker_decode, {"long": expected("said")["long"][:, :1].tolist()}, hush=False
    )
    oracle = expected("talker_states")["long"]
    torch.testing.assert_close(torch.stack(states), oracle, atol=5e-5, rtol=0)


def test_the_mixture_draws_as_nemo_does_from_the_same_noise(folder):
    head = Stage(folder, "eartts_talker").module.mog_head
    head._speaker.inference_noise_scale = NOISE
    plan = plan_draws(list(range(16)), [0] * 16, [(1.0, 0, TOP_P)] * 16, 1)[:, 0]
    latents = head(drawn("states", 16, 2, 32), plan, drawn("noise", 16, 16))
    torch.testing.assert_close(latents, torch.tensor(recorded()["latents"]), atol=1e-5, rtol=1e-4)


def test_the_codec_leaves_no_seams(stage):
    codec = stage("audio_codec")
    codes = {call: codes.tolist() for call, codes in expected("codes").items()}
    sound = {c: rows.flatten() for c, rows in codec.run(codec.module.codec_chunk, codes).items()}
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
    heard = encoder.run(encoder.module.encode, {"short": spans_of(speech("short"))})
    torch.testing.assert_close(heard["short"].float(), expected("heard")["short"], atol=0.1, rtol=0)
    read_prompts(llm, folder)
    text = llm.run(llm.module.decode, heard, draw=GREEDY, penalty=1.0)["short"]
    assert text[0, 0] == expected("said")["short"][0, 0]
    open_voices(talker)
    codes = talker.run(talker.module.talker_decode, {"short": text.tolist()}, hush=False)["short"]
    assert codes[0, 0] == expected("codes")["short"][0, 0]
    sound = codec.run(codec.module.codec_chunk, {"short": expected("codes")["short"].tolist()})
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
    write_configs(checkpoint := Checkpoint(tmp_path, random=True), tiny=False)
    model = NemotronDuplex(checkpoint, DuplexSettings())
    rounds = plan_rounds(model.config.speaker.tts_config)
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
