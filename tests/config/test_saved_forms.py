"""Configs as editors and people save them."""

import codecs
import contextlib
import re
import time

import msgspec
import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from mstar.cli import check
from mstar.cli.main import build_parser
from mstar.config.schema import EngineConfig, load_config, parse_config
from mstar.errors import ConfigError
from tests.config.test_config import deploy
from tests.support.properties import examples, plain_data, values_of

CLEAN = """\
model: orpheus
max_seq_len: 2048
cuda_graphs: false
dist_timeout_s: 1000.0
compile_level: 2
knobs: {step_thread_core: 1}
node_groups:
  - node_names: [LLM]
    ranks: [0]
  - {node_names: [snac_decoder], ranks: [1]}
rank_devices: {1: 0}
resources:
  kv_cache:
    max_num_pages: 100
    prefix_cache_salt: "café\t2024"
model_kwargs:
  chunk_frames: 2
"""
SAME = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "notepad": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").rstrip().encode(),
    "tabs after keys": CLEAN.replace(": ", ":\t").replace(", ", ",\t"),
    "tabs at the ends": CLEAN.replace("\n", "\t\n"),
    "tabs before comments": CLEAN.replace("\n", "\t# why\n\t# more\n\t\n"),
    "quoted numbers": re.sub(r"(?<=[ \[{])([\d.]+|false)\b", r'"\1"', CLEAN),
    "leading zeros": CLEAN.replace(" 100\n", " 0100\n"),
    "exponent": CLEAN.replace("1000.0", "1e3"),
    "capitals": CLEAN.replace("false", "FALSE"),
    "empty blocks": CLEAN.replace("resources:", "resources:\n  attn:\n    # backend: dense")
    + "client_streams:\nwarmup_requests:\nprivate_media_hosts:\nspeculation_mixes_walks:\n",
    "anchors": CLEAN.replace("max_num_pages: 100", "<<: &small {max_num_pages: 100}"),
    "json with tabs": msgspec.json.format(msgspec.json.encode(yaml.safe_load(CLEAN))).replace(
        b"  ", b"\t"
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "my config.YAML"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("form", SAME)
def test_a_config_means_the_same_however_it_was_saved(saved, tmp_path, form):
    deployment = deploy(saved(SAME[form]), tmp_path / "model")
    config, cache = deployment.config, deployment.caches["kv_cache"]
    assert (config.max_seq_len, config.cuda_graphs, config.dist_timeout_s) == (2048, False, 1000)
    assert (config.compile_level, config.knobs.step_thread_core) == (2, 1)
    assert (config.rank_devices, deployment.placement.ranks) == ({1: 0}, [0, 1])
    assert (cache.max_num_pages, cache.prefix_cache_salt) == (100, "café\t2024")
    assert deployment.model.settings.chunk_frames == 2


def test_empty_blocks_leave_the_defaults(saved):
    empty = "model: llama\nknobs:\nnode_groups:\nrank_devices:\nresources:\nmodel_kwargs:\nweights:"
    assert load_config(saved(empty)) == EngineConfig(model="llama")


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


LAUGHS = "a: &a [x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)
FAULTS = {
    "tab": (changed("    ranks", "\tranks"), 9, "indented with a tab; use spaces"),
    "tab after spaces": (changed("    max_num", "  \tmax_num"), 14, "indented with a tab"),
    "twice": (CLEAN + "max_seq_len: 5", 18, "'max_seq_len' is set twice, first on line 2"),
    "twice inside": (changed("{1: 0}", "{1: 0, '01': 1}"), 11, "'1' is set twice"),
    "latin-1": (CLEAN.encode("cp1252"), 15, "not UTF-8"),
    "control": (changed("2048", "20\x1b48"), 2, "control character '\\x1b'"),
    "no-break space": (changed(": false", ":\xa0false"), 3, "no-break space"),
    "code fence": (f"```yaml\n{CLEAN}```\n", 1, "'`'"),
    "unclosed": (changed("[0]", "[0"), 10, "begins on line 9"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", 18, "another document"),
    "no value": (changed("false", ""), 3, "give it a value, or remove it"),
    "unit": (changed("2048", "2k"), 2, "max_seq_len: Expected `int"),
    "time of day": (changed("1000.0", "1:30"), 4, "dist_timeout_s: Expected `float"),
    "no date": (changed("2048", "2024-13-45"), 2, "max_seq_len: Expected `int"),
    "huge": (changed("2048", "9" * 30), 2, "too large"),
    "python": (changed("2048", "!!python/object/apply:os.getpid []"), 2, "remove the tag"),
    "key": (changed("    ranks", "    rank"), 9, "did you mean 'ranks'"),
    "rank": (changed("{1: 0}", "{one: 0}"), 11, "rank_devices: Expected `int`"),
    "family": (changed("orpheus", "Orpheus"), 1, "did you mean 'orpheus'"),
    "node": (changed("[snac_decoder]", "[snac]"), 10, "did you mean 'snac_decoder'"),
    "resource": (changed("kv_cache", "kv_cach"), 13, "did you mean 'kv_cache'"),
    "not indented": (changed("  kv_cache", "kv_cache"), 13, "under 'resources'"),
    "setting": (changed(" 100\n", " many\n"), 14, "max_num_pages: Expected `int"),
    "model's setting": (changed("frames: 2", "frames: 0"), 17, "chunk_frames: Expected `int` >= 1"),
    "deep": ("model: " + "[" * 100_000, 1, "32 levels deep"),
    "circular": ("model: &self [*self]", 1, "32 levels deep"),
    "aliases": (LAUGHS, 1, "20,000 entries"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_is_reported_at_once_with_its_line_and_cause(saved, fault):
    content, line, cause = FAULTS[fault]
    began = time.process_time()
    with pytest.raises(ConfigError, match=f"config.YAML: line {line}: .*{re.escape(cause)}"):
        await check.run(build_parser().parse_args(["check", str(saved(content)), "--weights=tiny"]))
    assert time.process_time() - began < 1


def test_a_file_of_weights_is_not_read_whole(saved):
    with saved("").open("wb") as file:
        file.truncate(1 << 34)
    with pytest.raises(ConfigError, match="may have 256 KiB"):
        load_config(file.name)


def assert_reaches_workers(config):
    arrived = msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=EngineConfig)
    assert arrived == config or "nan" in repr(config)


@examples(40)
@given(values_of(EngineConfig), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans())
def test_any_valid_config_is_read_back(saved, config, line_end, flow, utf16):
    data = msgspec.to_builtins(config)
    text = yaml.safe_dump(data, line_break=line_end, default_flow_style=flow, allow_unicode=True)
    # PyYAML writes U+0085 bare, and every reader takes that for a line break.
    assume("\x85" not in text)
    assert load_config(saved(text.encode("utf-16" if utf16 else "utf-8-sig"))) == config


SLIPS = [*":-[]{},&*!|>'\"%@`#?=~ \t\n\r\0\x85\ufeff\xa0", "!!int ", "!!set ", "!!bool ", "<<: "]
SLIPS += ["&a ", "*a", "0x", "0b_", "._", '"\\ud800"', '"\\UFFFFFFFF"', "---\n", ".nan", "? "]
EDITS = st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(["", *SLIPS]))


@examples(400)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_slip_of_the_hand_gives_a_config_or_a_line(saved, edits):
    text = CLEAN
    for start, length, typed in edits:
        text = text[:start] + typed + text[start + length :]
    try:
        config = load_config(saved(text))
    except ConfigError as error:
        message = str(error)
    else:
        return assert_reaches_workers(config)
    # What is missing has no line, and a key that is not plain text is named in its place.
    assert re.search(r"YAML: (line \d+: |a config is a map|.* field `model`|unknown key )", message)
    return None


@examples(200)
@given(st.dictionaries(st.sampled_from(EngineConfig.__struct_fields__), plain_data(), max_size=2))
def test_any_value_of_any_key_is_taken_or_refused(data):
    with contextlib.suppress(ConfigError):
        assert_reaches_workers(parse_config({"model": "llama"} | data))
