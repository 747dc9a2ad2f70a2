"""What an operator sees when the files or the folders are unfit."""

import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.folders import fresh_model, write_configs
from tests.support.servers import MSTAR, free_port

pytestmark = pytest.mark.slow


def refusal(*arguments, before=()):
    command = [*before, *MSTAR, "serve", *arguments, "--host", "127.0.0.1", "--port", free_port()]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr.splitlines()[-1]


def test_nan_weights_stop_the_start(tmp_path):
    write_configs(tmp_path, "llama")
    fresh_model(tmp_path, "llama").save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, path)
    assert "model.norm.weight holds NaN" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("options", "weights", "cause"),
    [
        ("ro", "tiny", "Read-only file system"),
        ("size=4k", "tiny", "No space left"),
        ("nr_inodes=2", "own", "No space left"),
    ],
)
def test_a_full_or_read_only_folder_is_named(tmp_path, tiny_llama, options, weights, cause):
    """The folder is mounted in a namespace of the server's own."""
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    before = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", mount, tmp_path]
    flags = ["--weights", tiny_llama[0] if weights == "own" else weights]
    line = refusal("llama", *flags, "--socket-path-prefix", tmp_path, before=before)
    assert cause in line
    assert str(tmp_path) in line
