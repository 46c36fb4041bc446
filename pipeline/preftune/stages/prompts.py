"""Prompts: read them, fit them to the model, and set some aside for validation and evaluation."""

from collections.abc import Mapping, Sequence

from preftune.config import Config, Prompts
from preftune.console import say, warn
from preftune.data.prompt_sources import Text, read_texts
from preftune.data.splitting import divide, text_key, unwrap
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.lm.fitting import Fitter, passages
from preftune.results import Split

IMPORTED_SHARE = 10  # holding out a prompt that has imported picks costs them, so only 1 in 10 is


def split_prompts(
    config: Config,
    wanted: int,
    imported: Sequence[str],
    asked: Mapping[str, str | None],
    earlier: Split | None,
) -> Split:
    """`asked` are the prompts that the run's labelers have seen, each with its key if that is known."""
    settings, fitter = config.prompts, Fitter.load(config)
    texts = _fit(_read(settings, fitter) if settings.source else list(map(Text, imported)), fitter)
    keys = {prompt: text_key(text.prompt, settings) for prompt, text in texts.items()}
    references = {prompt: list(text.references) for prompt, text in texts.items() if text.references}
    chat = bool(fitter.tokenizer.chat_template)
    if earlier and earlier.keys.keys() == keys.keys() and earlier.wanted == wanted:
        return earlier.but(references=references, keys=keys, chat=chat)

    def among(known: set[str | None]) -> set[str]:
        return {prompt for prompt, key in keys.items() if key in known or text_key(prompt, settings) in known}

    labeled = among({*asked.values(), *(text_key(prompt, settings) for prompt in asked)})
    with_imports = labeled | among({text_key(prompt, settings) for prompt in imported})
    fewest = min(wanted, max(1, len(keys) // IMPORTED_SHARE))
    if len(keys) - len(with_imports) >= fewest:
        labeled, count = with_imports, wanted
    else:
        count = fewest if imported else wanted
    sides = divide(keys, labeled, count, earlier.cuts if earlier and wanted == earlier.wanted else None)
    if len(sides.held_out) < wanted:
        warn(f"only {len(sides.held_out)} prompts are held out, not eval.prompts = {wanted}")
    say(
        f"Prompts: {len(sides.train)} for training, {len(sides.validation)} for checks, "
        f"{len(sides.held_out)} held out"
    )
    return Split(**sides._asdict(), references=references, keys=keys, chat=chat, wanted=wanted)


def _read(settings: Prompts, fitter: Fitter) -> list[Text]:
    if settings.mode == "rows":
        return list(read_texts(settings))
    return [
        Text(passage)
        for text in read_texts(settings)
        for passage in passages(text.prompt, fitter.tokenizer, settings.min_tokens, settings.max_tokens)
    ]


def _fit(texts: list[Text], fitter: Fitter) -> dict[str, Text]:
    """Each distinct prompt with the text that it was made from. The file's order does not matter."""
    settings = fitter.settings
    distinct = {unwrap(text.prompt, settings): text for text in texts if text.prompt.strip()}
    if not distinct:
        raise PreftuneError(f"{settings.source or 'what was imported'} has no prompts")
    if len(distinct) > settings.limit:
        say(f"Using {settings.limit} of {len(distinct)} prompts (prompts.limit)")
    chosen = sorted(distinct, key=digest)[: settings.limit]
    prompts, trimmed = fitter.fit(chosen)
    if trimmed:
        lost = "start" if settings.keep == "end" else "end"
        warn(f"{trimmed} of {len(prompts)} prompts were too long and lost their {lost}")
    return {prompt: distinct[text] for prompt, text in zip(prompts, chosen, strict=True)}
