"""Read the prompts, fit them to the model, and set some aside for validation and evaluation."""

from preftune.config import Config
from preftune.console import say, warn
from preftune.data.files import write_json
from preftune.data.prompt_sources import Text, read_texts
from preftune.digest import digest
from preftune.errors import PreftuneError
from preftune.labels.store import IMPORTED
from preftune.lm.fitting import Fitter, passages
from preftune.lm.loading import context_length, load_config, load_tokenizer
from preftune.run.folder import PromptSplit, Run
from preftune.run.plan import Plan

VALIDATION_PROMPTS = 64


def prepare_prompts(run: Run) -> PromptSplit:
    plan, wanted = Plan(run), run.config.eval.prompts
    if plan.is_current("prompts"):
        return run.prompts
    with run.locked():
        wanted, files = max(wanted, run.record("prompts").get("wanted", 0)), plan.prompt_files()
        inputs, fitter = plan.prompts_inputs(), make_fitter(run.config)
        if plan.prompts_are_imported():
            prompts = _fit([Text(pick.prompt) for pick in run.store.picks(IMPORTED)], fitter, run.config)
            # Holding a prompt out costs its labels.
            split = _split(prompts, min(wanted, max(1, len(prompts) // 10)), set())
        else:
            split = _split(
                _fit(_read(run.config, fitter), fitter, run.config), wanted, run.store.asked_prompts()
            )
        with run.producing("prompts", inputs) as (out, record):
            write_json(out / "prompts.json", split._asdict())
            record |= {"files": files, "wanted": wanted, "chat": bool(fitter.tokenizer.chat_template)}
            record |= {"train": digest(split.train), "held_out": digest(split.held_out)}
            record["references"] = digest(split.references)
    say(
        f"Prompts: {len(split.train)} for training, {len(split.validation)} for checks, "
        f"{len(split.held_out)} held out"
    )
    return split


def make_fitter(config: Config) -> Fitter:
    room = context_length(load_config(config.model)) - config.sampling.max_tokens
    return Fitter(load_tokenizer(config.model, config.sampling.template), config.prompts, room)


def _read(config: Config, fitter: Fitter) -> list[Text]:
    settings = config.prompts
    if settings.mode == "rows":
        return list(read_texts(settings))
    return [
        Text(passage)
        for text in read_texts(settings)
        for passage in passages(text.prompt, fitter.tokenizer, settings.min_tokens, settings.max_tokens)
    ]


def _fit(texts: list[Text], fitter: Fitter, config: Config) -> dict[str, list[str]]:
    """Distinct prompts with their references, in an order that depends on the seed and not on the file's."""
    settings = config.prompts
    distinct = {fitter.unwrap(text.prompt): text.references for text in texts if text.prompt.strip()}
    if not distinct:
        raise PreftuneError(f"{settings.source or 'what was imported'} has no prompts")
    if len(distinct) > settings.limit:
        say(f"Using {settings.limit} of {len(distinct)} prompts (prompts.limit)")
    chosen = sorted(distinct, key=lambda text: digest(config.seed, text))[: settings.limit]
    prompts, trimmed = fitter.fit(chosen)
    if trimmed:
        lost = "start" if settings.keep == "end" else "end"
        warn(f"{trimmed} of {len(prompts)} prompts were too long and lost their {lost}")
    return {prompt: list(distinct[text]) for prompt, text in zip(prompts, chosen, strict=True)}


def _split(prompts: dict[str, list[str]], wanted: int, labeled: set[str]) -> PromptSplit:
    if len(prompts) < 2:
        raise PreftuneError("there is only 1 distinct prompt: training and evaluation need at least one each")
    held_out = [prompt for prompt in prompts if prompt not in labeled][: min(wanted, len(prompts) // 2)]
    if not held_out:
        raise PreftuneError("every prompt has been labeled, so none can be held out: add new prompts")
    if len(held_out) < wanted:
        warn(f"only {len(held_out)} prompts can be held out, not eval.prompts = {wanted}")
    taken = set(held_out)
    rest = [prompt for prompt in prompts if prompt not in taken]
    checks = min(VALIDATION_PROMPTS, len(rest) // 8)
    references = {prompt: known for prompt, known in prompts.items() if known}
    return PromptSplit(rest[checks:], rest[:checks], held_out, references)
