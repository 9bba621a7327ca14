"""A prefill node and a decode node on one card must give the bits of one engine, over each transport."""

from typing import Any

from scripts.gpu_checks.engine import engine_options, finish, open_engine
from scripts.gpu_checks.setting import Setting
from scripts.measure.running import fresh_prompt, running
from splitserve.core.sampling_params import SamplingParams
from splitserve.launch.options.flags import to_flags
from splitserve.options import EngineOptions
from support.engine.tiny_models import byte_tokenizer


def run(setting: Setting) -> dict[str, Any]:
    # The interpreter's products are BLAS's, whose bits depend on a row's place in its tile. So its prompt is
    # short enough for every policy to cut it alike.
    length, blocks = setting.pick((1024, 512), (8, 16))
    prompt, params = fresh_prompt(length), {"seed": 1, "max_tokens": 4, "logprobs": 0}
    figures: dict[str, Any] = {}
    with setting.model_folder(num_hidden_layers=setting.pick(4, 1)) as folder:
        byte_tokenizer().save(f"{folder}/tokenizer.json")
        small = {"num_gpu_blocks_override": blocks, "max_num_seqs": 4, "max_num_batched_tokens": length // 2}
        options = engine_options(setting, folder, deterministic=True, **small)
        expected = _answer_alone(options, prompt, SamplingParams(**params))
        body = params | {"prompt": prompt, "ignore_eos": True, "return_token_ids": True}
        setting.free_memory()
        flags = [*to_flags(options, exclude={"model"}), "--prefill-nodes=1", "--decode-nodes=1"]
        for transport in ("shm", "zmq"):
            with running("serve", folder, *flags, f"--transport={transport}") as server:
                (choice,) = server.answer(body)["choices"]
                same = (choice["token_ids"], choice["logprobs"]["token_logprobs"]) == expected
                second_s, third_s = server.stream(length, 3)[0].gaps
                cluster = server.cluster()
            recomputed = cluster["nodes"][1]["prompt_tokens_computed"]
            figures |= {
                f"{transport}, same bits": same,
                f"{transport}, test block, GB/s": cluster["links"][0]["gigabytes_per_s"],
                f"{transport}, first to second token, ms": 1e3 * second_s,
                f"{transport}, second to third token, ms": 1e3 * third_s,
            }
            if recomputed or not same:
                figures["failed"] = f"over {transport}, the bits changed or the KV did not cross"
    return figures


def _answer_alone(options: EngineOptions, prompt: list[int], params: SamplingParams) -> tuple[list, list]:
    with open_engine(options) as engine:
        engine.add(prompt, params)
        tokens = [token for step in finish(engine).values() for token in step]
    return [token.id for token in tokens], [token.logprob for token in tokens]
