from splitserve.core.cost_model import CostModel
from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence
from splitserve.prefill_node.policy import PrefillPolicy


def test_a_chunk_ends_on_a_block_unless_it_ends_the_prompt():
    prompts = [Sequence(n, n, Request([0] * length, SamplingParams())) for n, length in enumerate((21, 300))]
    chunks = PrefillPolicy(CostModel(1e-3, 1e-6, 1e-12), block_size=16).prompt_chunks([], prompts, 100, None)
    assert [(chunk.start, chunk.stop) for chunk in chunks] == [(0, 21), (0, 64)]
