"""A real server under the usual limit of 1,024 files, with more stalled connections than that."""

import psutil
import pytest

from support.answers import random_prompt
from support.api.stalled import stalled_bodies
from support.cluster.processes import Command


@pytest.mark.slow
@pytest.mark.parametrize("hard", [1024, 4096])
def test_stalled_bodies_take_neither_the_files_nor_the_memory(tiny_model, hard):
    limited = ["sh", "-c", f'ulimit -S -n 1024 && ulimit -H -n {hard} && exec "$@"', "sh"]
    flags = ["--served-model-name=m", "--port=0", "--device=cpu", "--mixed-nodes=1"]
    with Command("serve", tiny_model, *flags, "--num-gpu-blocks-override=64", prefix=limited) as server:
        client = server.wait_until_ready()
        api = psutil.Process(client.cluster()["api_servers"][0]["pid"])
        assert api.rlimit(psutil.RLIMIT_NOFILE) == (hard, hard)
        before, expected = api.memory_info().rss, client.answer(random_prompt(20, 0))
        for count, size in ((1100, 100), (200, 8_000_000)):
            with stalled_bodies(client.url, count, size):
                assert client.request("GET", "/health").status == 200
                assert client.answer(random_prompt(20, 0)) == expected
                assert api.memory_info().rss - before < 250e6
        assert ("over 768 connections" in server.output) == (hard == 1024)
        assert "unprepared requests" in server.output
