"""--config, and the flags whose spelling is vLLM's."""

import json

import pytest

from splitserve.cli.app import app
from splitserve.errors import SetupError
from splitserve.launch.specs import ServeSpec
from splitserve.options import DEFAULT_MODEL

CLEAN = """version: 1
model: café/model
max_model_len: 8K
revision: 0123
served-model-name: no
no-enable-prefix-caching: true
enforce-eager: yes
threads: null
mixed-nodes: 2
allowed-origins:
  - https://a.example
  - https://b.example
api-key: 007
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """The spec that `serve` would launch with."""
    launched = []
    monkeypatch.setattr("splitserve.launch.launcher.serve", lambda spec, launcher: launched.append(spec))
    monkeypatch.setattr("splitserve.cli.serve.log_to_stderr", lambda name: None)
    monkeypatch.chdir(tmp_path)

    def run(config, *flags, command="serve"):
        (tmp_path / "c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        app([command, *flags, "--config", "c.yaml"], prog_name="splitserve", standalone_mode=False)
        return launched.pop()

    return run


def test_values_are_read_as_on_a_command_line(serve):
    spec = serve(CLEAN)
    server, engine = spec.server, spec.engine
    assert engine.model_dump(exclude_unset=True) == {
        "model": "café/model",
        "max_model_len": 8192,
        "revision": "0123",
        "enable_prefix_caching": False,
        "enforce_eager": True,
    }
    assert (server.served_model_name, server.api_key, spec.counts) == (("no",), ("007",), (None, None, 2))
    assert server.allowed_origins == ("https://a.example", "https://b.example")


def test_the_command_line_wins(serve):
    flags = ("other", "--api_key", "a", "b", "--enable-prefix-caching", "--allowed-origins", '["*"]')
    spec = serve(CLEAN, *flags, "--mixed-nodes=1")
    server, engine = spec.server, spec.engine
    assert (engine.model, engine.enable_prefix_caching, engine.max_model_len) == ("other", True, 8192)
    assert (server.api_key, server.allowed_origins, spec.counts) == (("a", "b"), ("*",), (None, None, 1))


def test_an_empty_list_is_not_the_default(serve):
    assert serve("allowed-origins: '*'\nallowed-headers: []").server.allowed_headers == ()


def test_no_model_or_flag_is_taken_for_a_key(serve):
    with pytest.raises(SetupError, match="followed by a flag"):
        serve(CLEAN, "org/model", "--api-key", "--port", "8001")
    with pytest.raises(SetupError, match="Put MODEL first"):
        serve(CLEAN, "--api-key", "a", "org/model")
    assert serve("# nothing", "--api-key", "a", "--api-key=b", "org/model").server.api_key == ("a", "b")


@pytest.mark.parametrize(
    ("config", "line", "model", "names"),
    [
        ("", "o/m --served-model-name prod --served-model-name alias", "o/m", "prod alias"),
        ("", "o/m --served-model-name prod alias o/other prod", "o/m", "prod alias o/other"),
        ("", "--served_model_name prod alias --port 1 o/m", "o/m", "prod alias"),
        ("", "--served-model-name prod alias", DEFAULT_MODEL, "prod alias"),
        ("", "--served-model-name prod o/m", "o/m", "prod"),
        ("", "--served-model-name prod gpt2", "gpt2", "prod"),
        ("", "--served-model-name prod folder", "folder", "prod"),
        ("", "--served-model-name=prod other", "other", "prod"),
        ("", "--served-model-name prod alias o/m --api-key a b", "o/m", "prod alias"),
        ("served-model-name: [prod, alias]", "o/m", "o/m", "prod alias"),
        ("model: o/m\nserved-model-name: old", "--served-model-name prod alias", "o/m", "prod alias"),
    ],
)
def test_every_name_is_kept_and_told_from_the_model(serve, tmp_path, config, line, model, names):
    (tmp_path / "folder").mkdir()
    spec = serve(f"{config}\n# end", *line.split())
    server, engine = spec.server, spec.engine
    assert (engine.model, server.model_names(model)) == (model, tuple(names.split()))


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("model: o/m", "--served-model-name prod o/other"),
        ("#", "--served-model-name a o/one --served-model-name b o/two"),
        ("#", "--served-model-name a o/one --admin-key secret o/two"),
        ("#", "--admin-key secret other"),
    ],
)
def test_a_word_that_could_be_the_model_or_not_is_refused(serve, config, line):
    with pytest.raises(SetupError, match="Put MODEL first"):
        serve(config, *line.split())


def test_children_get_every_list_and_key_and_which_fields_were_set(serve):
    lists = ("--served-model-name", "[a]", "b,c", "--allowed-hosts", "A.example:80", "*.b.example,[::1]")
    config = (
        "api-key: user-secret\nadmin-key: [secret-1, secret-2]\nallowed-origins: '*'\nallowed-headers: []"
    )
    spec = serve(config, "o/m", *lists)
    server = spec.server
    assert server.served_model_name == ("[a]", "b,c")
    assert server.allowed_hosts == ("a.example", "*.b.example", "[::1]")
    assert "secret" not in repr(spec)
    received = ServeSpec.model_validate(
        json.loads(json.dumps(spec.model_dump(exclude_unset=True, context="child")))
    )
    assert received.server.admin_key == ("secret-1", "secret-2")
    assert (received, received.engine.model_fields_set) == (spec, {"model"})


def test_a_batch_hands_every_name_to_its_server(monkeypatch):
    started = []
    monkeypatch.setattr("splitserve.batch.targets.private_server", started.append)
    monkeypatch.setattr("splitserve.batch.runner.run_batch", lambda *arguments: 0)
    app(["run-batch", "-i", "a", "-o", "b", "--served-model-name", "prod", "o/alias"], standalone_mode=False)
    assert started[0].server.served_model_name == ("prod", "o/alias")


def test_a_repeated_list_flag_of_the_planner_adds_up(monkeypatch):
    def stop(options):
        raise LookupError(options.hardware, options.price)

    monkeypatch.setattr("splitserve.planning.plan.run_plan", stop)
    line = "plan --hardware h100 --hardware a100,l40s --price h100=3 --price a100=2"
    with pytest.raises(LookupError) as stopped:
        app(line.split(), standalone_mode=False)
    assert stopped.value.args == (("h100", "a100", "l40s"), ("h100=3", "a100=2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \r\n\r\n"])
def test_any_way_of_saving_gives_the_same_settings(serve, encoding, ending):
    assert serve((ending + CLEAN.replace("\n", ending)).encode(encoding)) == serve(CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max-num-seq: 4", "Did you mean 'max-num-seqs'"),
        ("role: mixed", "belongs to `node`"),
        ("launcher-fd: 3", "not a flag of `serve`"),
        ("config: c.yaml", "not a flag of `serve`"),
        ("block_size: 32", "also set on line 1"),
        ("dtype: bflot16", "Did you mean bfloat16"),
        ("port: 70000", "less than or equal to 65535"),
        ("mixed-nodes: many", "mixed-nodes: .*integer"),
        ("enforce-eager: perhaps", "true or false"),
        ("host: [a, b]", "one value"),
        ("host: {a: b}", "nested"),
        ("allowed-origins: app.example", "https://app.example"),
        ("version: 2", "only `version: 1`"),
        ("api-key:", "has no value"),
        ("api-key: []", "lists no key"),
        ("admin-key: []", "lists no key"),
        ("admin-key: secret key", "no space"),
        ("admin-key: ${secret}", "SPLITSERVE_ADMIN_KEY"),
        ("served-model-name: []", "lists no name"),
        ("served-model-name: [a, '']", "not be empty"),
        ("allowed-hosts: https://llm.example", "no scheme"),
        ("api-key: ''", "not empty"),
        ("api-key: secret key", "no space"),
        ("api-key: ${secret}", "not expanded"),
        ("api-key: [a, $API_KEY]", "not expanded"),
        ("api-key: *secret", "quote a value"),
        ("api-key: secret: key", "not valid YAML"),
        ("api-key: secret\x07", "control character"),
        ("model: caf\udce9", "Save the file as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(serve, line, message):
    with pytest.raises(SetupError, match=rf"^c\.yaml, line 3: .*{message}") as refusal:
        serve(f"block-size: 16\n\n{line}\n".encode(errors="surrogateescape"))
    assert "secret" not in str(refusal.value)


def test_a_file_with_no_settings_or_a_hidden_fault_is_named(serve):
    for text, message in (("\n", "is empty"), ("- port", "flag: value"), ("port:\xa01\nhost: a", "no-break")):
        with pytest.raises(SetupError, match=message):
            serve(text)


def test_a_mistake_on_the_command_line_is_not_blamed_on_the_file(serve):
    with pytest.raises(SetupError, match=r"^--port 70000"):
        serve("port: 1", "--port=70000")


@pytest.mark.parametrize(
    ("command", "required"),
    [("coordinator", ""), ("node", "role: mixed"), ("run-batch", "input-file: a\noutput_file: b")],
)
def test_the_other_commands_read_it_too(serve, command, required):
    with pytest.raises(SetupError, match=r"c\.yaml, line 1: block-size 7"):
        serve(f"block-size: 7\n{required}", command=command)
