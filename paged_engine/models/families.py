"""Every supported family, by the `model_type` of its config.json."""

from paged_engine.models.gpt2 import GPT2
from paged_engine.models.llama import LLAMA
from paged_engine.models.mistral import MISTRAL
from paged_engine.models.qwen2 import QWEN2
from paged_engine.models.qwen3 import QWEN3

FAMILIES = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3, "gpt2": GPT2}
