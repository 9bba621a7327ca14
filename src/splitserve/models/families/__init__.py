"""Every supported family, by the `model_type` of its config.json."""

from splitserve.models.families.gpt2 import GPT2
from splitserve.models.families.llama import LLAMA
from splitserve.models.families.mistral import MISTRAL
from splitserve.models.families.qwen2 import QWEN2
from splitserve.models.families.qwen3 import QWEN3

FAMILIES = {"llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3, "gpt2": GPT2}
