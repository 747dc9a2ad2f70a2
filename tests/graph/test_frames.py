import pytest

from mstar.graph import FrameNode, Sampling


@pytest.mark.parametrize("asked", [{"logprobs": 0}, {"logprobs": 3}, {"grammar": 'start: "a"'}])
def test_a_frame_loop_refuses_logprobs_and_grammars(asked):
    node = FrameNode("talker", lambda weights: None, [], codes=2, vocab_size=8)
    for sampling in (Sampling(**asked), Sampling(residual=Sampling(**asked))):
        with pytest.raises(ValueError, match=r"'talker'.*no logprobs or grammar"):
            node.decode([0], sampling=sampling, conditions=[1])
