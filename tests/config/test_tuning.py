import gc
import logging
import os

import pytest
import yaml

from mstar.config.schema import Knobs, parse_config
from mstar.config.tuning import describe_inert, with_environment
from mstar.errors import ConfigError, StartupError
from mstar.worker.knobs import choose_core, tune_process
from tests.support.engines import engine_for, reply_to


def config_of(text):
    return parse_config(yaml.safe_load(f"model: llama\n{text}"))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("pre_plan", "0", 0),
        ("device_loopback", "True", True),
        ("gc_gen0_threshold", "5000", 5000),
        ("step_thread_core", "auto", "auto"),
        ("step_thread_core", "off", False),
        ("kv_plan_cache", "", 7),
    ],
)
def test_a_variable_overrides_its_knob(monkeypatch, name, text, value):
    monkeypatch.setenv(f"MSTAR_{name.upper()}", text)
    assert getattr(with_environment(config_of(f"knobs: {{{name}: 7}}")).knobs, name) == value


@pytest.mark.parametrize(("text", "value"), [("0", False), ("on", True), ("A, B", ["A", "B"])])
def test_a_variable_overrides_tp_async_sched(monkeypatch, text, value):
    monkeypatch.setenv("MSTAR_TP_ASYNC_SCHED", text)
    assert with_environment(config_of("tp_async_sched: [LLM]")).tp_async_sched == value


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("MSTAR_SAMPLER_SLOTS", "-1", "true, false or a number"),
        ("MSTAR_STEP_THREAD_CORE", "true", "off, auto or a CPU number"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, text, advice):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ConfigError, match=f"{variable} is '{text}'; set it to {advice}"):
        with_environment(config_of(""))


def test_a_resources_inert_switch_is_named():
    config = config_of("resources: {attn: {decode_tensor_cores: false}}")
    assert "(decode_tensor_cores)" in describe_inert(config, on_gpu=True)[0]


def test_each_knob_either_acts_or_is_named_in_one_line():
    names = set(Knobs.__struct_fields__)
    [line] = describe_inert(config_of(f"knobs: {dict.fromkeys(names, 0)}"), on_gpu=True)
    assert {name for name in names if name not in line} == {"gc_gen0_threshold", "step_thread_core"}
    assert describe_inert(config_of(""), on_gpu=False) == []


@pytest.mark.parametrize(
    "text",
    [
        "tp_async_sched: false",
        "speculation_mixes_walks: {LLM: true}",
        "tp_allreduce: flashinfer",
        "tp_allreduce_max_kb: 64",
        "gpu_memory_fraction: 0.5",
    ],
)
def test_a_setting_that_changes_nothing_says_so(text):
    [line] = describe_inert(config_of(text), on_gpu=False)
    assert text.partition(":")[0] in line


@pytest.mark.parametrize(
    ("setting", "cores"), [("off", [None, None]), ("auto", [5, 2]), ("0", [0, 1]), ("1", [1, 2])]
)
def test_each_worker_gets_its_own_core(setting, cores):
    knobs = config_of(f"knobs: {{step_thread_core: {setting}}}").knobs
    assert [choose_core(knobs, worker, {0, 1, 2, 5}) for worker in (0, 1)] == cores


def test_a_core_out_of_reach_is_refused():
    with pytest.raises(StartupError, match=r"on CPU 4.*choose another number or 'auto'"):
        choose_core(Knobs(step_thread_core=3), 1, {0, 1, 2, 3})


@pytest.mark.parametrize(("setting", "threshold"), [(4321, 4321), (True, 100_000), (0, None)])
def test_the_collector_takes_its_threshold(setting, threshold):
    before = gc.get_threshold()
    try:
        tune_process(Knobs(gc_gen0_threshold=setting), None)
        assert gc.get_threshold()[0] == (threshold or before[0])
    finally:
        gc.set_threshold(*before)


async def test_two_ranks_apply_the_knobs_and_say_each_thing_once(monkeypatch, caplog, capfd):
    monkeypatch.setenv("MSTAR_STEP_THREAD_CORE", "auto")
    caplog.set_level(logging.INFO, "mstar")
    engine = engine_for(
        "llama",
        "tiny",
        node_groups=[{"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}],
        tp_allreduce="symm_oneshot",
        tp_async_sched=["LLM"],
        resources={"attn": {"decode_tensor_cores": False}},
    )
    async with engine:
        reply = await reply_to(engine, "Hello", max_output_tokens=4, ignore_eos=True)
        assert os.sched_getaffinity(engine.worker_pids[0]) == {max(os.sched_getaffinity(0))}
    assert len(reply.token_ids) == 4
    assert caplog.text.count("one step ahead (tp_async_sched)") == 1
    warnings = capfd.readouterr().err
    assert warnings.count("'tp_allreduce: symm_oneshot': there is no GPU") == 1
