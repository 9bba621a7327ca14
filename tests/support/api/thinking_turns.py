"""A template that thinks, and turns for the scripted back end to play under it."""

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


BUSY_TURN = "<think>Hm.</think>Let me look." + call("weather", '{"city": "Zürich }"}') + call("now", "{}")


def say(api, text):
    api.coordinator.play(*api.ids(text), api.model.eos_ids[0])


def last_prompt(api):
    return b"".join(map(api.model.tokenizer.piece, api.coordinator.last.prompt)).decode()
