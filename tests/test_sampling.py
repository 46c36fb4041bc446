import shutil
from dataclasses import replace

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig

from preftune.compute.device import choose_placement
from preftune.compute.seeding import seeded
from preftune.config import Sampling
from preftune.errors import PreftuneError
from preftune.lm.fitting import passages, trim
from preftune.lm.model import LanguageModel
from preftune.lm.packing import Group
from preftune.lm.sampling import Sampler
from preftune.lm.token_head import TokenHead

PROMPTS = ["A", "The old door", "When the rain had stopped, she went down to the harbour and waited"]
GROUPS = [Group([5], [[7, 8, 0], [9]]), Group([*range(1, 9), 0, *range(20, 28)], [[3, 4], [6, 5, 4, 3]])]


def load(name, **options):
    return LanguageModel.load(name, choose_placement("cpu", "fp32"), 0.7, **options)


def plain_logprobs(model, prompt, reply):
    logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / 0.7
    return logits.log_softmax(-1)[range(len(reply)), reply]


def test_logprobs_and_gradients_equal_those_of_each_reply_alone_in_transformers(any_tiny):
    ours, theirs = load(any_tiny, trainable=True), AutoModelForCausalLM.from_pretrained(any_tiny).eval()
    logprobs, _, mask = ours.logprobs(GROUPS)
    expected = torch.cat([plain_logprobs(theirs, g.prompt, reply) for g in GROUPS for reply in g.replies])
    assert mask.sum(1).tolist() == [3, 1, 2, 4]
    assert_close(logprobs[mask], expected, atol=1e-5, rtol=0)
    weights = torch.linspace(-1, 2, len(expected))
    (logprobs[mask] @ weights).backward()
    (expected @ weights).backward()
    for name in ours.exact_weights:
        gradients = (trunk.get_parameter(name).grad for trunk in (ours.trunk, theirs.base_model))
        assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_cached_decoding_equals_decoding_each_reply_from_scratch(any_tiny):
    model = load(any_tiny)
    drawn = Sampler(model, Sampling(max_tokens=9, cut_at="e", cut_after=2)).draw(PROMPTS, 4, seeded(1))
    uniforms = torch.rand(3, 4, 9, 2, generator=seeded(1))
    assert len({len(reply.tokens) for group in drawn for reply in group}) > 2
    for prompt, group, draws in zip(model.encode(PROMPTS), drawn, uniforms, strict=True):
        for reply, steps in zip(group, draws, strict=True):
            states = model.trunk(torch.tensor([prompt + reply.tokens[:-1]])).last_hidden_state[0]
            assert (
                model.head.draw(states[len(prompt) - 1 :], steps[: len(reply.tokens)]).tolist()
                == reply.tokens
            )


def test_samples_depend_on_neither_layout_nor_batch_nor_the_checkpoints_settings(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "greedy")
    greedy = GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=0)
    greedy.save_pretrained(tmp_path / "greedy")
    samplers = [
        Sampler(load(tiny), Sampling()),
        Sampler(load(tiny), Sampling(batch=4)),
        Sampler(replace(load(tiny), share_prompts=False), Sampling()),
        Sampler(load(str(tmp_path / "greedy")), Sampling()),
    ]
    first, *others = (sampler.draw(PROMPTS, 4, seeded(0)) for sampler in samplers)
    assert others == [first] * 3


def test_an_opening_that_the_prompts_share_is_run_once_and_changes_no_sample(tiny):
    prompts, model, widths = [" the" * 70 + prompt for prompt in ("", *PROMPTS)], load(tiny), []
    plain = Sampler(replace(model, share_prompts=False), Sampling()).draw(prompts, 4, seeded(0))
    model.trunk.get_input_embeddings().register_forward_hook(lambda _, ids, out: widths.append(ids[0].shape))
    assert Sampler(model, Sampling()).draw(prompts, 4, seeded(0)) == plain
    assert widths[0] == (1, 69)


def test_tokens_are_drawn_with_their_probabilities():
    weight = torch.randn(70, 3, generator=seeded(0)) * 0.4
    head, state = TokenHead(weight, None, 0.7, torch.float32), torch.ones(3)
    tokens = head.draw(state.expand(50_000, -1), torch.rand(50_000, 2, generator=seeded(1)))
    expected = (weight @ state / 0.7).double().softmax(0) * 50_000
    assert chisquare(tokens.bincount(minlength=70), expected).pvalue > 0.01


def test_the_first_tokens_of_a_prompts_candidates_are_independent(tiny):
    groups = Sampler(load(tiny), Sampling(max_tokens=1, batch=4096)).draw(["The"] * 1000, 4, seeded(0))
    bins = torch.tensor([[reply.tokens[0] // 100 for reply in group] for group in groups])
    for other in (1, 2, 3):
        assert chi2_contingency((bins[:, 0] * 4 + bins[:, other]).bincount().view(4, 4)).pvalue > 0.001


def scripted(tiny, pieces, **settings):
    model = load(tiny)
    script = iter(model.tokenizer.convert_tokens_to_ids(pieces))
    model.head.draw = lambda *given: torch.tensor([next(script)])
    return Sampler(model, Sampling(max_tokens=4, **settings)).draw(["x<end>y"], 1, seeded(0))[0][0]


def test_a_reply_is_cut_at_the_first_late_stop_even_inside_a_merged_token(tiny):
    assert scripted(tiny, [".", "a", '."', "b"], cut_at=".", cut_after=2)[1:] == ('.a."', True, True)
    assert scripted(tiny, ["a", ".", "b", "c"], cut_at=".", cut_after=2)[1:] == ("a.bc", False, False)


def test_end_of_text_is_the_last_action_and_ends_nothing_inside_a_prompt(tiny):
    reply = scripted(tiny, ["a", "b", "<end>", "c"])
    assert (len(reply.tokens), reply.text, reply.complete) == (3, "ab", True)


def test_with_no_rule_for_cutting_a_reply_at_the_token_limit_is_incomplete_but_shown(tiny):
    assert scripted(tiny, ["a", ".", "b", "c"])[1:] == ("a.bc", False, True)
    assert scripted(tiny, ["a", ".", "b", "<end>"])[1:] == ("a.b", True, True)


def test_a_sampler_at_another_temperature_draws_as_one_loaded_with_it(tiny):
    cooler = LanguageModel.load(tiny, choose_placement("cpu", "fp32"), 0.2)
    usual, drawn = Sampler(load(tiny), Sampling()), Sampler(cooler, Sampling()).draw(PROMPTS, 4, seeded(0))
    assert usual.at(0.2).draw(PROMPTS, 4, seeded(0)) == drawn != usual.draw(PROMPTS, 4, seeded(0))


def test_incomplete_replies_are_drawn_again(tiny):
    sampler = Sampler(load(tiny), Sampling(max_tokens=3, cut_at="e", cut_after=1))
    assert not all(reply.complete for group in sampler.draw(PROMPTS, 4, seeded(0)) for reply in group)
    assert all(reply.complete for group in sampler.draw_complete(PROMPTS, 4, seeded(0)) for reply in group)


def test_a_prompt_that_leaves_no_room_is_refused_or_trimmed_and_counted(tiny):
    model, long = load(tiny), " the" * 1019 + "!"
    assert len(model.encode([long])[0]) == 1020
    with pytest.raises(PreftuneError, match="1020 tokens"):
        Sampler(model, Sampling(max_tokens=32)).draw([long], 1, seeded(0))
    assert trim([long, "short"], model.tokenizer, 992) == [" the" * 991 + "!", "short"]


def test_passages_are_whole_sentences_within_the_limits(tiny):
    model = load(tiny)
    found = list(passages("Mr. Ash came\nhome. It was late! " * 20, model.tokenizer, 20, 40))
    assert len(found) > 5
    assert all(text.startswith(("Mr. Ash", "It was")) and text.endswith(("home.", "late!")) for text in found)
    assert all(19 <= len(ids) <= 41 for ids in model.encode(found))  # the first word loses its space
