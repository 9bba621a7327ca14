from support.simulator.world import World


def load(world, count, length=8):
    pick = world.random
    return [world.submit([pick.randrange(4) for _ in range(length)], max_tokens=20) for _ in range(count)]


def test_several_nodes_of_each_role_share_the_work_and_keep_to_their_roles():
    world = World()
    nodes = world.start("prefill", "prefill", "decode", "decode", blocks=256)
    load(world, 12)
    world.settle()
    read = [node.scheduler.prompt_tokens_computed for node in nodes]
    written = [node.scheduler.tokens_generated for node in nodes]
    assert min(read[:2]) >= 24
    assert read[2:] == [0, 0]
    assert sum(written[:2]) == 12
    assert written[2:] == [6 * 19, 6 * 19]


def test_mixed_nodes_read_their_own_prompts():
    world = World()
    nodes = world.start("mixed", "mixed", blocks=256)
    load(world, 4)
    world.settle()
    assert [node.scheduler.tokens_generated for node in nodes] == [40, 40]
    assert world.cluster.links.by_id == {}


def test_requests_wait_at_the_coordinator_not_on_nodes():
    world = World()
    _, decode = world.start("prefill", "decode", blocks=256, max_num_seqs=2)
    clients = load(world, 10)
    world.wait(lambda: all(client.output for client in clients[:2]))
    assert len(decode.scheduler.sequences) == 2
    assert len(world.cluster.waiting.queue) == 8
    world.settle()


def test_a_one_token_request_needs_no_decode_node():
    world = World()
    _, decode = world.start("prefill", "decode")
    decode.frozen = True
    client = world.submit([1, 2, 3, 1, 2], max_tokens=1)
    world.wait(lambda: client.ending == "length", seconds=0.5)


def test_a_request_goes_only_to_a_node_that_can_hold_all_of_it():
    world = World()
    (small,), (large,) = world.start("mixed", blocks=8), world.start("mixed", blocks=64)
    load(world, 3)
    world.settle()
    assert (small.scheduler.tokens_generated, large.scheduler.tokens_generated) == (0, 60)


def test_a_request_that_no_node_can_hold_does_not_hold_up_the_others():
    world = World(restarts=False)
    (large,), _ = world.start("mixed", blocks=64), world.start("mixed", blocks=8)
    (stranded,) = load(world, 1)
    large.kill()
    world.wait(lambda: world.cluster.waiting.queue)
    small = world.submit([1, 2])
    world.wait(lambda: small.ending == "length", seconds=1)
    assert stranded.ending is None
