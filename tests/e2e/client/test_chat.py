import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from splitserve.client.chat import run_chat
from splitserve.coordinator.errors import ServingError
from splitserve.errors import SetupError
from support.api.scripted_coordinator import WAIT_S, Gate

EOS = 2


def ids(server, text):
    return server.model.tokenizer.encode(text, add_special_tokens=False)


def last_prompt(server):
    return b"".join(map(server.model.tokenizer.piece, server.coordinator.last.prompt)).decode()


def test_a_quick_reply_is_printed_as_plain_text(server, capsys):
    server.coordinator.play(*ids(server, "[bold]hi[/] :smile:\x1b[2J\x9b\r 🦔\n\tend"), EOS)
    run_chat(server.url + "/v1", None, None, "Hello")
    assert capsys.readouterr().out == "[bold]hi[/] :smile:[2J 🦔\n\tend\n"


def test_piped_lines_are_turns_of_one_conversation(server, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfone\r\n\ntwo")))
    server.coordinator.play(*ids(server, "Yes."), EOS)
    run_chat(server.url, "m", "Be brief.", None)
    assert capsys.readouterr().out == "Yes.\nYes.\n"
    turns = [("system", "Be brief."), ("user", "one"), ("assistant", "Yes."), ("user", "two")]
    assert last_prompt(server).startswith(
        "".join(f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in turns)
    )


def test_failures_get_one_message(server, dead_url):
    with pytest.raises(SetupError, match="Nothing answers"):
        run_chat(dead_url, "m", None, "Hello")
    with pytest.raises(SetupError, match="no model 'other'"):
        run_chat(server.url, "other", None, "Hello")
    with pytest.raises(SetupError, match="maximum context length"):
        run_chat(server.url, None, None, "word " * 300)
    server.coordinator.play(100, ServingError("the node died"))
    with pytest.raises(SetupError, match="the node died"):
        run_chat(server.url, None, None, "Hello")


def read_until(terminal, ending):
    seen = b""
    while not seen.endswith(ending):
        assert select.select([terminal], [], [], WAIT_S)[0], seen
        seen += os.read(terminal, 1)


def test_on_a_terminal_ctrl_c_stops_one_reply_and_ctrl_d_leaves(server):
    terminal, child_end = pty.openpty()
    program = (
        "import signal, sys; from splitserve.client.chat import run_chat\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job inherits it ignored.
        "run_chat(sys.argv[1], None, None, None)"
    )
    streams = {"stdin": child_end, "stdout": child_end, "stderr": child_end}
    with subprocess.Popen([sys.executable, "-c", program, server.url], **streams) as chat:
        try:
            server.coordinator.play(ids(server, "Once upon"), Gate())
            read_until(terminal, b"> ")
            os.write(terminal, b"story\n")
            read_until(terminal, b"Once upon")
            chat.send_signal(signal.SIGINT)
            read_until(terminal, b"> ")
            assert server.coordinator.last.closed.wait(WAIT_S)

            os.write(terminal, b"refused " * 300 + b"\n")
            read_until(terminal, b"maximum context length")
            read_until(terminal, b"> ")

            server.coordinator.play(ids(server, "Fine."), EOS)
            os.write(terminal, b"shorter\n")
            read_until(terminal, b"Fine.")
            read_until(terminal, b"> ")
            assert "Once upon" in last_prompt(server)
            assert "refused" not in last_prompt(server)
            os.write(terminal, b"\x04")
            assert chat.wait(WAIT_S) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(child_end)
