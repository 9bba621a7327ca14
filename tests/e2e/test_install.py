"""The package as users get it, and beside their own files."""

import pkgutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

import splitserve
from support.cluster.processes import Command

ROOT = Path(__file__).parents[2]
LINKED = ("coordinator", "decode_node", "kernels", "kv_transfer", "prefill_node")


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_folder_hides_an_exported_name():
    """Importing `splitserve.bench.x` would put that folder in the place of the function `bench`."""
    assert not {module.name for module in pkgutil.iter_modules(splitserve.__path__)} & {*splitserve.__all__}


def test_the_root_does_not_shadow_the_kernels_that_transformers_imports():
    script = "from importlib.util import find_spec; print(find_spec('kernels').origin)"
    assert python("-c", script).strip() == str(distribution("kernels").locate_file("kernels/__init__.py"))


@pytest.mark.slow
def test_transformers_imports_at_the_root():
    script = "from transformers import LlamaForCausalLM as model; print(model.__name__)"
    assert python("-c", script).strip() == "LlamaForCausalLM"


@pytest.mark.slow
def test_llm_works_beside_files_named_as_our_folders(tmp_path, tiny_model):
    for name in set(LINKED) - {"kernels"} | {"api", "core", "engine", "models"}:
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'{__file__} was imported')")
    (tmp_path / "main.py").write_text(
        "from splitserve import LLM, SamplingParams\n"
        f"with LLM({tiny_model!r}, device='cpu', threads=1, num_gpu_blocks_override=8) as llm:\n"
        "    (result,) = llm.generate('Hi', SamplingParams(max_tokens=3, ignore_eos=True))\n"
        "print(len(result.outputs[0].token_ids))\n"
    )
    assert python("main.py", cwd=tmp_path).strip() == "3"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_copy_is_one_whole_package_and_serves(form, tmp_path, tiny_model):
    site = tmp_path / "site"
    if form == "git":
        source = f"git+{ROOT.as_uri()}"
        listing = ["git", "ls-tree", "-r", "--name-only", "HEAD"]
    else:
        python("-m", "hatchling", "build", "--target", form, "--directory", tmp_path)
        (source,) = tmp_path.glob("splitserve-*")
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source
    )

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "splitserve"}
    listed = subprocess.check_output([*listing, "src", *LINKED], cwd=ROOT, text=True).split()
    package = site / "splitserve"
    installed = {path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    expected = {package / name.removeprefix("src/splitserve/") for name in listed}
    assert installed == expected - {package / name for name in LINKED}

    flags = "--served-model-name=m", "--port=0", "--device=cpu", "--num-gpu-blocks-override=16"
    with Command("serve", tiny_model, *flags, env={"PYTHONPATH": str(site)}) as command:
        assert len(command.wait_until_ready().answer([5, 6], max_tokens=3).token_ids) == 3
