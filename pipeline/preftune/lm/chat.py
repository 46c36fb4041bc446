"""From prompts to tokens. Sampling, the reward model and PPO all come through here."""

import json
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from preftune.data.conversations import Messages, as_messages, as_text
from preftune.errors import PreftuneError, first_line


def add_system_prompt(tokenizer: PreTrainedTokenizerBase, system: str) -> None:
    """Into the chat template itself, so that it goes wherever the tokenizer goes.

    A conversation that begins with a system message of its own keeps that one.
    """
    if not tokenizer.chat_template:
        raise PreftuneError("prompts.system needs a model with a chat template: use prompts.prefix instead")
    # JSON's syntax is also Jinja's, so the text stays a string whatever it holds.
    turn = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    tokenizer.chat_template = (
        f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}"
        + tokenizer.get_chat_template()
    )
    other = [{"role": "system", "content": f"Not {system}"}, *as_messages("Hello")]
    if _render(tokenizer, other, True) == _render(tokenizer, other[1:], True):
        raise PreftuneError("the model's chat template ignores prompts.system: use prompts.prefix instead")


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
    first = tokenizer(after_reply(tokenizer).strip(), add_special_tokens=False)["input_ids"][:1]
    return [token for token in first if token in tokenizer.added_tokens_decoder]


def after_reply(tokenizer: PreTrainedTokenizerBase, question: str = "") -> str:
    """What the template writes behind a reply. With a next question, that runs up to its answer."""
    messages = [*as_messages("Hello"), {"role": "assistant", "content": "Goodbye"}]
    messages += as_messages(question) if question else []
    return _render(tokenizer, messages, bool(question)).rpartition("Goodbye")[2]


def _render(tokenizer: PreTrainedTokenizerBase, messages: Messages, for_reply: bool) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=for_reply)
    except TemplateError as error:
        raise PreftuneError(f"the model's chat template refuses a prompt: {first_line(error)}") from None
