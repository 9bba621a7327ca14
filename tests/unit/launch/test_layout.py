import pytest

from splitserve.errors import SetupError
from splitserve.launch.layout import NodePlan, lay_out


def test_the_default_divides_the_cores_between_a_prefill_and_a_decode_node():
    nodes = [NodePlan("prefill", 3), NodePlan("decode", 2)]
    assert lay_out(None, None, None, cores=5, threads=None) == (nodes, None)


def test_one_core_gets_one_mixed_node_and_the_reason():
    nodes, remark = lay_out(None, None, None, cores=1, threads=None)
    assert nodes == [NodePlan("mixed", 1)]
    assert "single core" in remark


def test_once_a_count_is_given_the_others_are_zero():
    assert lay_out(None, None, 2, cores=8, threads=3).nodes == [NodePlan("mixed", 3)] * 2


def test_one_gpu_gets_one_mixed_node_however_many_cores_there_are():
    nodes, remark = lay_out(None, None, None, cores=16, threads=None, gpus=[3])
    assert nodes == [NodePlan("mixed", 16, gpu=3)]
    assert "single GPU" in remark


def test_each_node_gets_its_own_gpu_and_idle_ones_are_mentioned():
    nodes, remark = lay_out(None, None, None, cores=16, threads=None, gpus=range(8))
    assert [(node.role, node.gpu, node.gpu_share) for node in nodes] == [("prefill", 0, 1), ("decode", 1, 1)]
    assert "6 of 8 GPUs are idle" in remark


def test_nodes_that_share_a_gpu_share_its_memory():
    nodes, _ = lay_out(1, 2, None, cores=16, threads=None, gpus=[0, 1])
    assert [(node.gpu, node.gpu_share) for node in nodes] == [(0, 0.5), (1, 1), (0, 0.5)]


def test_the_ranks_of_a_node_get_neighbouring_gpus_and_their_share_of_the_cores():
    ranks = {"prefill": 2, "decode": 4, "mixed": 1}
    nodes, remark = lay_out(2, 1, None, cores=16, threads=None, gpus=range(8), ranks_of=ranks.get)
    assert nodes == [NodePlan("prefill", 4, 0), NodePlan("prefill", 4, 2), NodePlan("decode", 8, 4)]
    assert remark is None


def test_a_model_that_takes_every_gpu_gets_one_mixed_node_and_more_is_refused():
    nodes, remark = lay_out(None, None, None, cores=8, threads=None, gpus=range(4), ranks_of=lambda _: 4)
    assert nodes == [NodePlan("mixed", 8, 0)]
    assert "4 GPUs, at 4 for a node," in remark
    with pytest.raises(SetupError, match="8 ranks needs as many GPUs, and there are 4"):
        lay_out(None, None, None, cores=8, threads=None, gpus=range(4), ranks_of=lambda _: 8)
