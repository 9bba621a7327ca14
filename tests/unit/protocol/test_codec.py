import msgpack
import pytest

from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Emitted, Token
from splitserve.core.slo import Slo
from splitserve.protocol.codec import EnvelopeCodec, MalformedMessageError
from splitserve.protocol.messages import Continue, Envelope, SequenceSpec, Tokens

PARAMS = SamplingParams(seed=2**64 - 1, logit_bias={7: -1.5}, stop_token_ids=[2], temperature=1e-40)


@pytest.mark.parametrize(
    "message",
    [
        Continue(2**62, SequenceSpec(Request([1, 2], PARAMS, slo=Slo(0.5), group=7), 3, 0, [3]), None),
        Tokens([Emitted(1, 0, Token(5, -0.1 - 2**-30, ((5, -0.1), (6, -2.0)), "stop"), 16)]),
    ],
)
def test_a_message_arrives_with_every_bit(message):
    envelope = Envelope("a.1", "b", 7, message)
    assert EnvelopeCodec().decode(EnvelopeCodec().encode(envelope)) == envelope


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        msgpack.packb(7),
        msgpack.packb(["Nothing", {}, "a", "b", 1]),
        msgpack.packb([["Cancel"], {}, "a", "b", 1]),
        msgpack.packb(["Cancel", {"attempt": "x"}, "a", "b", 1]),
        msgpack.packb(["Cancel", {"attempt": 1}, "a", "b"]),
        msgpack.packb(["Granted", {"attempt": 1, "first_block": 0, "blocks": [-1]}, "a", "b", 1]),
    ],
)
def test_anything_else_is_malformed(data):
    with pytest.raises(MalformedMessageError):
        EnvelopeCodec().decode(data)
