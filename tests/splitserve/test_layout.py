from splitserve.launch.layout import lay_out


def test_the_default_divides_the_cores_between_a_prefill_and_a_decode_node():
    assert lay_out(None, None, None, cores=5, threads=None) == ([("prefill", 3), ("decode", 2)], None)


def test_one_core_gets_one_mixed_node_and_the_reason():
    nodes, remark = lay_out(None, None, None, cores=1, threads=None)
    assert nodes == [("mixed", 1)]
    assert "single core" in remark


def test_once_a_count_is_given_the_others_are_zero():
    assert lay_out(None, None, 2, cores=8, threads=3).nodes == [("mixed", 3), ("mixed", 3)]
