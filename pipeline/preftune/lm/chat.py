"""From prompts to tokens. Sampling, the reward model and PPO all come through here."""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from preftune.data.conversations import Messages, as_messages, as_text
from preftune.errors import PreftuneError, first_line


def encode_prompts(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str]) -> list[list[int]]:
    """With the tokenizer's chat template, if it has one."""
    if not tokenizer.chat_template:
        return tokenizer(list(map(as_text, prompts)), verbose=False)["input_ids"]
    texts = [_render(tokenizer, as_messages(prompt), True) for prompt in prompts]
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special token that the template puts after a reply. Generation settings often leave it out."""
    if not tokenizer.chat_template:
        return []
    messages = [*as_messages("Hello"), {"role": "assistant", "content": "Goodbye"}]
    after = _render(tokenizer, messages, False).rpartition("Goodbye")[2].strip()
    first = tokenizer(after, add_special_tokens=False)["input_ids"][:1]
    return [token for token in first if token in tokenizer.added_tokens_decoder]


def _render(tokenizer: PreTrainedTokenizerBase, messages: Messages, for_reply: bool) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=for_reply)
    except TemplateError as error:
        raise PreftuneError(f"the model's chat template refuses a prompt: {first_line(error)}") from None
