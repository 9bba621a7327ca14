"""One model on several ranks: what each loads, and what they exchange during a step."""
